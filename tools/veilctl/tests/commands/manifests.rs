//! What `veilctl enclave manifest` writes about mounts, links and large files.

use std::os::unix::fs::symlink;

use veil_manifest::source::Launch;
use veil_manifest::tree::{BLOCK, GROUP, leaf};
use veil_manifest::{MountSource, Place};

use super::*;

fn command(rest: &str) -> Vec<&str> {
    let start = ["enclave", "manifest", "-o", "m.toml"];
    start.into_iter().chain(rest.split(' ')).collect()
}

fn generate(folder: &TempDir, rest: &str) -> Launch {
    succeed(folder, &command(rest));
    Launch::new(Some(&folder.path().join("m.toml")), None).unwrap()
}

#[test]
fn scratch_directories_are_in_memory_unless_they_are_granted() {
    let folder = TempDir::new().unwrap();
    let memory = |mib: u64| MountSource::Memory { size: mib << 20 };
    let linux = |path, writable| MountSource::Linux { path, writable };
    let (shm, tmp) = (("/dev/shm", memory(256)), ("/tmp", memory(256)));
    for (rest, expected) in [
        ("--stdin", &[shm, tmp][..]),
        ("--write /tmp/out", &[shm, tmp]),
        ("--write /tmp/", &[shm]),
        ("--protect /tmp", &[shm]),
        ("--read /", &[]),
        ("--shared-memory", &[tmp]),
        ("--profile vault", &[]),
        (
            "--memory /tmp=1G --memory /run",
            &[shm, ("/run", memory(256)), ("/tmp", memory(1024))],
        ),
        (
            "--mount /tmp=/a:rw --mount /b=/c:d:ro",
            &[
                ("/b", linux("/c:d", false)),
                shm,
                ("/tmp", linux("/a", true)),
            ],
        ),
    ] {
        let launch = generate(&folder, &format!("/bin/sh {rest}"));
        let mounts = launch.manifest().mounts.into_iter();
        assert_eq!(
            Vec::from_iter(mounts.map(|it| (it.path, it.source))),
            expected,
            "{rest}"
        );
        assert!(!launch.manifest().hands_out);
    }
    assert!(generate(&folder, "/bin/sh --hand-out").manifest().hands_out);
}

#[test]
fn a_wrong_mount_is_named() {
    let folder = TempDir::new().unwrap();
    for (rest, cause) in [
        ("--memory tmp", "is not an absolute path"),
        ("--memory /tmp=1.5G", "a whole number and a unit"),
        ("--memory /tmp=64", "give a unit"),
        ("--mount /a", "expected PATH=LINUX_PATH"),
        ("--mount /a=/b:wr", "expected :rw or :ro"),
        ("--mount /a=/b --memory /a/", "/a is mounted twice"),
        ("--memory /a --write /a", "cannot mount at /a"),
    ] {
        let output = veilctl(&folder, &command(&format!("/bin/sh {rest}")));
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(
            !output.status.success() && message.contains(cause),
            "{rest}: {message}"
        );
    }
}

/// A program that finds a library by `$ORIGIN`, and a plugin that needs a library in another folder.
fn build_app(folder: &TempDir) {
    let script = "mkdir -p app/bin app/lib app/server
        library() { echo 'int f(void) { return 0; }' | cc -xc - -shared -fPIC -o $*; }
        library app/lib/libf.so
        library app/server/libvm.so -Wl,-soname,libvm.so
        library app/lib/plugin.so -Wl,--no-as-needed -Lapp/server -lvm
        echo 'int f(void); int main(void) { return f(); }' |
            cc -xc - -Lapp/lib -lf -Wl,-rpath,'$ORIGIN/../lib' -o app/bin/tool";
    let built = Command::new("sh")
        .args(["-ec", script])
        .current_dir(folder)
        .status();
    assert!(built.unwrap().success());
}

#[test]
fn only_a_program_must_have_all_its_libraries() {
    let folder = TempDir::new().unwrap();
    build_app(&folder);
    for (tree, is_named) in [("app", false), ("app/lib", true)] {
        let output = veilctl(
            &folder,
            &command(&format!("app/bin/tool --share . --pin {tree}")),
        );
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{message}");
        assert_eq!(message.contains("left out libvm.so"), is_named);
    }
    fs::remove_file(folder.path().join("app/lib/libf.so")).unwrap();
    assert_fails(
        &folder,
        &command("app/bin/tool --share ."),
        "cannot pin libf.so",
    );
}

#[test]
fn a_link_to_a_program_finds_the_libraries_beside_the_program() {
    let folder = TempDir::new().unwrap();
    build_app(&folder);
    symlink("app/bin/tool", folder.path().join("alternative")).unwrap();
    symlink("/mnt/share/alternative", folder.path().join("tool")).unwrap();

    let launch = generate(&folder, "/mnt/share/tool --share .");
    let manifest = launch.manifest();
    assert_eq!(manifest.program, Some("/mnt/share/tool"));
    assert_eq!(
        manifest.real_path(b"/mnt/share/tool"),
        Some("/mnt/share/app/bin/tool")
    );
    assert!(matches!(
        manifest.place(b"/mnt/share/app/lib/libf.so"),
        Place::Pinned(_)
    ));
}

#[test]
fn large_files_get_trees_beside_the_manifest() {
    let folder = TempDir::new().unwrap();
    let file = |name: &str| folder.path().join(name);
    let large = Vec::from_iter((0..GROUP * BLOCK + 5).map(|it| (it % 251) as u8));
    let contents = [
        ("large", &large[..]),
        ("even", &large[..5 * BLOCK]),
        ("small", &large[..4 * BLOCK]),
    ];
    for (name, bytes) in contents {
        fs::write(file(name), bytes).unwrap();
    }
    let rest = "/bin/sh --share . --pin large --pin even --pin small";
    fs::write(file("m.toml.trees"), "mine").unwrap();
    assert_fails(&folder, &command(rest), "m.toml.trees: it exists");
    assert!(!file("m.toml").exists());
    succeed(&folder, &command(&format!("{rest} --force")));

    let launch = generate(&folder, rest);
    let trees = fs::read(file("m.toml.trees")).unwrap();
    for (name, bytes) in contents {
        let manifest = launch.manifest();
        let Place::Pinned(hash) = manifest.place(format!("/mnt/share/{name}").as_bytes()) else {
            panic!("{name} is not pinned");
        };
        assert_eq!(*hash, leaf(bytes));
        assert_eq!(manifest.tree(hash).is_none(), name == "small");
        let Some(tree) = manifest.tree(hash) else {
            continue;
        };
        assert_eq!(tree.size, bytes.len() as u64);
        for (group, bytes) in (0..).zip(bytes.chunks(GROUP * BLOCK)) {
            let leaves = tree.leaves(group, |position, into| {
                std::io::Read::read_exact(&mut &trees[position as usize..], into)
            });
            assert_eq!(
                leaves.unwrap(),
                Vec::from_iter(bytes.chunks(BLOCK).map(leaf))
            );
        }
    }
}
