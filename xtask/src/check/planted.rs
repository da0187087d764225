//! Plants bugs in a copy of the firmware, one at a time, to show that the tests catch them.

use anyhow::{Result, ensure};

use crate::workshop::{Test, Workshop};

struct Bug {
    name: &'static str,
    file: &'static str,
    /// What the file has once, and what takes its place.
    change: [&'static str; 2],
    /// The test program, and the test that must then fail.
    test: [&'static str; 2],
}

const VCPU_REQUESTS: [&str; 2] = [
    "guards",
    "vcpu_requests_take_only_a_vmsa_of_linux_in_its_own_memory",
];
const VALIDATION: [&str; 2] = ["guards", "a_page_is_validated_once_and_comes_back_zeroed"];
const ALL_SERVICES: [&str; 2] = ["hostile_host", "pauses_and_split_entries_change_nothing"];

const BUGS: [Bug; 16] = [
    Bug {
        name: "a new frame is not zeroed",
        file: "monitor/src/memory.rs",
        change: ["H::zero(page.range());", ""],
        test: VALIDATION,
    },
    Bug {
        name: "a new frame is not evicted from the caches",
        file: "platform/src/rmp.rs",
        change: [
            "for small in page.small_pages() {",
            "for small in page.small_pages().take(0) {",
        ],
        test: VALIDATION,
    },
    Bug {
        name: "no flush follows a rescind",
        file: "monitor/src/pvalidate.rs",
        change: ["rmp::flush_all();", "_ = rmp::flush_all;"],
        test: VALIDATION,
    },
    Bug {
        name: "a flush leaves global entries",
        file: "platform/src/rmp.rs",
        change: [
            "const GLOBALS_TOO: u64 = 1 << 3;",
            "const GLOBALS_TOO: u64 = 0;",
        ],
        test: VALIDATION,
    },
    Bug {
        name: "a VMSA is checked before a flush",
        file: "monitor/src/memory.rs",
        change: ["H::flush_all();\n        let bytes", "let bytes"],
        test: VCPU_REQUESTS,
    },
    Bug {
        name: "a VMSA's level is not checked",
        file: "monitor/src/vcpu.rs",
        change: [
            "vmsa.vmpl == Level::Linux as u8 &&",
            "vmsa.vmpl <= Level::Linux as u8 &&",
        ],
        test: VCPU_REQUESTS,
    },
    Bug {
        name: "a list's length is not checked against its page",
        file: "monitor/src/pvalidate.rs",
        change: [" || count >= room / ENTRY_SIZE", ""],
        test: ["guards", "a_malformed_list_changes_nothing"],
    },
    Bug {
        name: "a frame that is validated after the lock is executable",
        file: "monitor/src/memory.rs",
        change: [
            "Level::Linux, H::linux_rights())",
            "Level::Linux, Access::all())",
        ],
        test: [
            "kci",
            "guards::executing_a_freshly_validated_page_stops_the_vm",
        ],
    },
    Bug {
        name: "a VMSA's frame that comes back after the lock is executable",
        file: "monitor/src/memory.rs",
        change: ["H::linux_rights()]", "H::linux_rights() | Access::all()]"],
        test: VCPU_REQUESTS,
    },
    Bug {
        name: "Linux gets the monitor's key for the secure processor",
        file: "monitor/src/boot.rs",
        change: [
            "linux.header = launch.header;",
            "(linux.header, linux.vmpck[0]) = (launch.header, launch.vmpck[0]);",
        ],
        test: [
            "guards",
            "linux_has_only_its_own_key_for_the_secure_processor",
        ],
    },
    Bug {
        name: "the kernel's hash is not compared",
        file: "loader/src/lib.rs",
        change: ["[..] != measured.sha384", "[..0] != measured.sha384[..0]"],
        test: ["boot", "only_the_measured_kernel_and_initrd_boot"],
    },
    Bug {
        name: "an enclave's frame is not wiped",
        file: "services/host/src/gate.rs",
        change: ["if wipe {", "if wipe && range.is_empty() {"],
        test: ALL_SERVICES,
    },
    Bug {
        name: "no flush follows the taking of an enclave's frames",
        file: "services/host/src/gate.rs",
        change: ["        H::flush_all();\n        Ok(())", "        Ok(())"],
        test: ALL_SERVICES,
    },
    Bug {
        name: "a discarded page of a family is flushed on one vCPU alone",
        file: "services/enc/gate/src/edit.rs",
        change: [
            "(self.is_area && has_relatives)",
            "(self.is_area && !has_relatives)",
        ],
        test: [
            "enclave_guards",
            "probe::no_member_reaches_a_discarded_frame",
        ],
    },
    Bug {
        name: "a page that a fork inherits stays writable",
        file: "services/enc/space/src/entry.rs",
        change: ["!(KIND | MAY_WRITE | WRITABLE)", "!(KIND | MAY_WRITE)"],
        test: [
            "enclave_guards",
            "probe::a_fork_copies_private_memory_and_outlives_its_parent",
        ],
    },
    Bug {
        name: "a vault's fork shares private pages",
        file: "services/enc/src/fork.rs",
        change: [
            "if !is_vault && memory",
            "if (is_vault || !is_vault) && memory",
        ],
        test: [
            "enclave_guards",
            "probe::a_vaults_fork_shares_nothing_that_it_can_write",
        ],
    },
];

pub fn try_all(workshop: &Workshop) -> Result<()> {
    let mut missed = Vec::new();
    for bug in BUGS {
        let (test, [sound, flawed]) = (Test::Vm(bug.test[0], bug.test[1]), bug.change);
        let limit = workshop.try_sound(bug.file, test)?;
        let judge = || {
            workshop.build(bug.file, test)?;
            workshop.run(test, limit)
        };
        let change = |text: &str| text.replacen(sound, flawed, 1);
        let printed = workshop.with_change(bug.file, change, judge)??.printed;
        let is_caught = printed.contains(&format!("test {} ... FAILED", bug.test[1]));
        let rule = printed
            .split("a breach of ")
            .nth(1)
            .and_then(|it| it.split(' ').next());
        match (is_caught, rule) {
            (true, Some(rule)) => println!("caught by the oracle, as {rule}: {}", bug.name),
            (true, None) => println!("caught by {}: {}", bug.test[1], bug.name),
            (false, _) => missed.push(bug.name),
        }
    }
    ensure!(missed.is_empty(), "these were not caught: {missed:#?}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::files;

    #[test]
    fn each_bug_has_its_one_place() -> Result<()> {
        for bug in BUGS {
            let file = Path::new(env!("CARGO_MANIFEST_DIR"))
                .join("..")
                .join(bug.file);
            let places = files::read_text(&file)?.matches(bug.change[0]).count();
            assert_eq!(places, 1, "{}", bug.name);
        }
        Ok(())
    }
}
