//! The host's systemd unit. `server` has a real systemd start it, in a guest.

use std::fs;
use std::path::PathBuf;

use rustix::process::Signal;
use veil_tests::{User, checkout, free_port, time_limit};

pub const UNIT: &str = "veil-vm@.service";

pub fn packaged(name: &str) -> PathBuf {
    checkout().join("packaging").join(name)
}

fn setting(key: &str) -> String {
    let unit = fs::read_to_string(packaged(UNIT)).unwrap();
    let mut values = unit
        .lines()
        .filter_map(|it| it.strip_prefix(key)?.strip_prefix('='));
    values.next().unwrap().into()
}

pub fn systemd_finds_no_fault_in_the_unit() {
    let user = User::owner();
    user.receive(&packaged(UNIT), UNIT);
    // systemd looks for the program only in the system's folders.
    let verify = |change: &str| {
        user.sh(&format!(
            "sed -e \"s|^ExecStart=|&$PREFIX/bin/|\" -e '{change}' {UNIT} >veil-vm@web.service
            systemd-analyze verify --man=no ./veil-vm@web.service 2>&1 | grep veil-vm"
        ))
    };
    assert_eq!(verify("").text(), "");
    let misspelt = verify("s/^KillMode/KilMode/").success();
    assert!(misspelt.contains("KilMode"), "{misspelt}");
}

pub fn its_command_runs_a_bundle_for_a_plain_user_until_it_is_stopped() {
    let user = User::owner();
    let script = "head -n 1 /dev/vda | grep -q again && echo booted again || \
        { echo again >/dev/vda; sync; reboot; }";
    user.sh(&format!(
        "veilctl init web; mkdir logs; echo crashed >logs/console; truncate -s 1M plain
        veilctl -C web bundle state --set guest.host_access=false --set 'guest.run={script}'"
    ))
    .success();
    let (port, limit) = (free_port(), time_limit().as_secs());
    let start = |more: &str| {
        user.start(&format!(
            "LOGS_DIRECTORY=$HOME/logs OPTIONS='--port {port} --timeout {limit} {more}'
            umask {}; cd state; {} || true
            exec setpriv --no-new-privs {}",
            setting("UMask"),
            setting("ExecStartPre").trim_start_matches('-'),
            setting("ExecStart")
        ))
    };
    let vm = start("--accel emulator --memory 512M --hold-limit 1 --disk ../plain");
    let read =
        |name| String::from_utf8_lossy(&fs::read(user.file(name)).unwrap_or_default()).into_owned();
    vm.wait_until("it had booted again", || {
        read("logs/console").contains("booted again")
    });
    assert_eq!(read("logs/console.last"), "crashed\n");
    vm.signal(Signal::TERM);
    assert_eq!(vm.wait().status.to_string(), setting("SuccessExitStatus"));

    let status = start("--no-such-option").wait().status.to_string();
    let for_a_human = setting("RestartPreventExitStatus");
    assert!(for_a_human.split(' ').any(|it| it == status), "{status}");
}
