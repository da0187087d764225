use std::fs::File;

use veil_tests::Project;

use crate::FAILED;

const CLOSED: [&str; 2] = ["--set", "guest.host_access=false"];

#[test]
fn asking_a_closed_guest_for_a_command_or_a_folder_names_the_key() {
    let project = Project::new();
    for options in [&["--", "true"][..], &["--share", "share"], &["--host-root"]] {
        let outcome = project.run(CLOSED.iter().chain(options));
        outcome.ends_with(1, "needs guest.host_access");
    }
}

#[test]
fn a_closed_guest_runs_its_measured_script_to_the_end() {
    let project = Project::new();
    let script = ["--set", "guest.run=echo $((6 * 7)) apples; poweroff"];
    assert_eq!(project.run(CLOSED.iter().chain(&script)).success(), "");
    assert!(project.console().contains("42 apples"));
}

/// With `--igvm`, the launcher cannot know that the guest is closed, and offers it everything.
#[test]
fn a_closed_guest_ignores_the_command_that_an_open_one_runs() {
    let project = Project::new();
    File::create(project.file("disk"))
        .unwrap()
        .set_len(1 << 20)
        .unwrap();
    let offer = |settings: &[&str]| {
        project.veilctl(["build"].iter().chain(settings)).success();
        let options = ["--igvm", "veil.igvm", "--disk", "disk"];
        project.run_script(
            options.iter().chain(settings),
            "echo intruder | tee /mnt/share/mark",
        )
    };
    let mark = project.share().join("mark");

    // An agent would have the port open, and no other process can open it then.
    let inspect = "guest.run=\
        until grep veil.agent /sys/class/virtio-ports/*/name; do sleep 0.1; done; sleep 2
        dd if=$(echo /dev/vport*) count=0 && echo port: free
        modprobe 9pnet_virtio
        echo offered: $(cat /sys/bus/virtio/devices/*/mount_tag) /dev/vd?
        echo mounted: $(grep -c -e 9p -e /dev/vd /proc/mounts)
        echo reading the console: $(ls -l /proc/[0-9]*/fd/0 | grep -c -e console -e tty)
        poweroff";
    let outcome = offer(&[CLOSED[0], CLOSED[1], "--set", inspect]);
    outcome.ends_with(FAILED, "powered off before the command had ended");
    assert!(outcome.stdout.is_empty() && !mark.exists());
    let console = project.console();
    for line in [
        "port: free\n",
        "offered: share /dev/vda\n",
        "mounted: 0\n",
        "reading the console: 0\n",
    ] {
        assert!(console.contains(line), "{line}");
    }

    assert_eq!(offer(&[]).success(), "intruder\n");
    assert!(mark.exists());
}
