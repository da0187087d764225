//! Builds Linux with Veil's patches and the owner's configuration.

use std::fs::{self, File};
use std::num::NonZero;
use std::path::{self, Path, PathBuf};
use std::process::Command;
use std::{io, thread};

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};
use veil_kbuild::{Kbuild, ORIGIN, Options, run};

use super::{HEADERS, IMAGE, folder_of};
use crate::commands::say;
use crate::files::{self, Limit};
use crate::git;
use crate::project::installed;

const SOURCES: &str = "share/veil/kernel";
/// Kconfig writes this into every whole configuration, and no fragment needs it.
const MARK_OF_A_WHOLE: &str = "CONFIG_CC_VERSION_TEXT";

/// The configuration that the owner asks for, which has passed all checks that need no source.
pub struct Wish {
    whole: Option<Options>,
    /// Veil's own choices, for which the fragments may leave no room.
    defaults: Options,
    fragments: Options,
    required: Options,
}

fn read(path: &Path) -> Result<Options> {
    Options::default().with(&path.to_string_lossy(), &Limit::TEXT.read_text(path)?)
}

impl Wish {
    pub fn read(files: &[PathBuf]) -> Result<Self> {
        let (mut whole, mut fragments) = (None, Options::default());
        for (index, file) in files.iter().enumerate() {
            let options = read(file)?;
            if options.value(MARK_OF_A_WHOLE) == "n" {
                fragments = fragments.then(&options);
                continue;
            }
            let name = file.display();
            ensure!(
                index == 0,
                "{name} is a whole configuration, so name it first"
            );
            let is_x86 = options.value("CONFIG_X86_64") == "y";
            ensure!(is_x86, "{name} is not for x86-64");
            whole = Some(options);
        }
        let sources = installed(SOURCES)?;
        let required = read(&sources.join("required.config"))?;
        let defaults = match whole {
            // A distribution's key is not at hand, and `veilctl` signs the modules anyway.
            Some(_) => (required.clone().without_unset()).with("", "CONFIG_MODULE_SIG_ALL=n")?,
            None => read(&sources.join("veil.config"))?.then(&required),
        };
        let all = whole.clone().unwrap_or_default().then(&defaults);
        required.check_kept_by(&all.then(&fragments))?;
        Ok(Self {
            whole,
            defaults,
            fragments,
            required,
        })
    }

    /// Gives the kernel a release of its own, so that no other kernel's modules load into it.
    fn configure(&self, kbuild: &Kbuild) -> Result<()> {
        let texts = self
            .whole
            .iter()
            .chain([&self.fragments])
            .map(Options::text);
        let hash = hex::encode(&Sha256::digest(String::from_iter(texts))[..4]);
        let name = format!("CONFIG_LOCALVERSION=\"-veil-{hash}\"");
        let options = self.defaults.clone().with("", &name)?.then(&self.fragments);
        let outcome = kbuild.resolve(self.whole.as_ref(), &options)?;
        let kept = self.required.check_kept_by(&outcome);
        kept.context("another option selects or excludes one that matters to Veil")?;
        self.fragments.check_honoured(&outcome)
    }
}

/// Replaces `folder` once the new kernel is whole. The work stays beside it, for the next build.
pub fn build(wish: &Wish, tarball: &Path, folder: &Path) -> Result<()> {
    let folder = path::absolute(folder)?.components().collect::<PathBuf>();
    let is_free = match fs::read_dir(&folder) {
        Ok(mut entries) => entries.next().is_none(),
        Err(error) => error.kind() == io::ErrorKind::NotFound,
    };
    ensure!(
        is_free || folder_of(&folder.join(IMAGE)).is_some(),
        "{} exists, and is no kernel that veilctl built: choose another --output",
        folder.display()
    );
    let work = folder.with_added_extension("work");
    ensure!(
        !work.to_string_lossy().contains([' ', ':', '#', '$']),
        "Linux cannot be built in a folder with a space, :, # or $ in its path: choose another --output"
    );
    let identity = identify(tarball)?;
    let _lock = open_work(&work)?;
    let kbuild = Kbuild {
        source: work.join("source"),
        output: work.join("objects"),
    };
    unpack(tarball, &identity, &kbuild)?;
    let version = kbuild.version(tarball)?;
    wish.configure(&kbuild).context("cannot configure Linux")?;

    let log = work.join("build.log");
    say(format_args!(
        "building Linux {version}; see {}",
        log.display()
    ));
    let jobs = thread::available_parallelism().map_or(1, NonZero::get);
    let (mut make, output) = (kbuild.make(), File::create(&log)?);
    make.args([&format!("-j{jobs}"), "bzImage", "modules"]);
    let status = make.stdout(output).status().context("cannot start make")?;
    ensure!(status.success(), "make failed ({status}), as it says above");

    let new = tempfile::tempdir_in(&work)?;
    let out = new.path().join("new");
    kbuild.export_headers(&out.join(HEADERS))?;
    kbuild.export_modules(&kbuild.all_modules()?, &out)?;
    let image = Limit::IMAGE.read(&kbuild.output.join("arch/x86/boot/bzImage"))?;
    let hash = hex::encode(Sha256::digest(&image));
    let origin = format!("version: {version}\nbzImage sha256: {hash}\n");
    fs::write(out.join(HEADERS).join(ORIGIN), origin)?;
    fs::write(out.join(IMAGE), image)?;
    if folder.exists() {
        fs::rename(&folder, new.path().join("old"))?;
    }
    fs::rename(out, &folder).with_context(|| format!("cannot write {}", folder.display()))
}

/// Takes the folder for this build alone, unless it holds something else.
fn open_work(work: &Path) -> Result<File> {
    let lock = work.join("veil.lock");
    let open = || {
        fs::create_dir_all(work)?;
        let is_ours = lock.exists() || work.read_dir()?.next().is_none();
        ensure!(is_ours, "it holds other files");
        let file = File::create(&lock)?;
        file.try_lock().context("another build is using it")?;
        git::ignore(work, &[b"*"]).map(|_| file)
    };
    open().with_context(|| format!("cannot work in {}", work.display()))
}

/// A hash of the tarball and of Veil's changes to it.
fn identify(tarball: &Path) -> Result<String> {
    let source = Limit::LARGE.read(tarball).context(
        "--source takes a tarball of Linux 6.12, such as that of Debian's package linux-source-6.12",
    )?;
    let mut hash = Sha256::new_with_prefix(source);
    for file in files::walk(&installed(SOURCES)?)?
        .iter()
        .filter(|it| it.is_file())
    {
        hash.update(Limit::TEXT.read(file)?);
    }
    Ok(hex::encode(hash.finalize()))
}

fn unpack(tarball: &Path, identity: &str, kbuild: &Kbuild) -> Result<()> {
    let (source, stamp) = (&kbuild.source, kbuild.source.with_extension("sha256"));
    if source.exists() && fs::read_to_string(&stamp).is_ok_and(|it| it == identity) {
        return Ok(());
    }
    say(format_args!("unpacking {}", tarball.display()));
    fs::write(&stamp, "")?;
    // Unpacked files may be older than the objects of other ones.
    for old in [source, &kbuild.output]
        .into_iter()
        .filter(|it| it.exists())
    {
        fs::remove_dir_all(old)?;
    }
    fs::create_dir(source)?;
    let mut tar = Command::new("tar");
    tar.args([
        "--extract",
        "--strip-components=1",
        "--no-same-owner",
        "--file",
    ]);
    run(tar.arg(path::absolute(tarball)?).current_dir(source))?;
    kbuild.version(tarball)?;
    let changes = installed(SOURCES)?;
    run(Command::new("cp")
        .arg("-rT")
        .args([&changes.join("files"), source]))?;
    for file in files::walk(&changes)? {
        if file.extension().is_some_and(|it| it == "patch") {
            let mut patch = Command::new("patch");
            patch.args(["--strip=1", "--fuzz=0", "--force", "--input"]);
            let applied = run(patch.arg(&file).current_dir(source));
            applied.with_context(|| format!("{} does not apply", file.display()))?;
        }
    }
    Ok(fs::write(stamp, identity)?)
}
