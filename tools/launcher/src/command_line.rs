//! QEMU's command line.

use std::ffi::{OsStr, OsString};
use std::os::fd::RawFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use veil_abi::{channel, layout};
use veil_agent_protocol::{HOST_ROOT_TAG, PORT_NAME, SHARE_TAG};

use crate::{Boot, Forward, RunOptions};

/// How the launcher reaches the emulator. Inherited descriptors leave no files behind.
pub struct Wiring {
    pub events: RawFd,
    pub control: RawFd,
    pub console: RawFd,
    pub agent: Option<RawFd>,
    pub rescue: Option<RawFd>,
    /// The loopback port that leads to the guest's relay.
    pub relay_port: Option<u16>,
}

pub fn build(options: &RunOptions, boot: &Boot, wiring: &Wiring) -> Vec<OsString> {
    let mut line = CommandLine(vec!["-nodefaults".into(), "-no-user-config".into()]);
    line.machine(options, boot);
    line.emulator(options, wiring);
    line.serial_ports(wiring);
    line.storage(options);
    line.network(options, wiring);
    line.0
}

struct CommandLine(Vec<OsString>);

impl CommandLine {
    fn add(&mut self, flag: &str, value: impl Into<OsString>) -> &mut Self {
        self.0.extend([flag.into(), value.into()]);
        self
    }

    /// Adds a property to the last value. QEMU reads a doubled comma as part of the text.
    fn with(&mut self, key: &str, value: impl AsRef<OsStr>) -> &mut Self {
        let parts: Vec<_> = value.as_ref().as_bytes().split(|&it| it == b',').collect();
        let last = self.0.last_mut().expect("the line is never empty");
        last.push(format!(",{key}="));
        last.push(OsString::from_vec(parts.join(&b",,"[..])));
        self
    }

    fn socket(&mut self, id: &str, descriptor: RawFd) -> &mut Self {
        self.add("-chardev", format!("socket,id={id},fd={descriptor}"))
    }

    fn machine(&mut self, options: &RunOptions, boot: &Boot) {
        self.add("-display", "none")
            .add("-accel", "tcg,thread=multi")
            .add("-cpu", "EPYC-Milan,check=off,svm=off")
            .add("-smp", options.cpus.to_string())
            .add("-m", format!("{}M", options.memory >> 20))
            .add("-machine", "q35,smm=off,sata=off,smbus=off")
            .with("confidential-guest-support", "snp")
            .with("igvm-cfg", "igvm")
            .add("-global", "apic-common.vapic=off")
            .add("-object", "igvm-cfg,id=igvm")
            .with("file", &boot.igvm);
        for (name, file) in [
            (layout::KERNEL_FILE, &boot.kernel),
            (layout::INITRD_FILE, &boot.initrd),
        ] {
            if let Some(file) = file {
                self.add("-fw_cfg", format!("name={name}"))
                    .with("file", file);
            }
        }
    }

    fn emulator(&mut self, options: &RunOptions, wiring: &Wiring) {
        self.add("-object", "sev-snp-emulator,id=snp")
            .with("events", format!("/proc/self/fd/{}", wiring.events));
        if let Some(file) = &options.stats {
            self.with("stats", file);
        }
        if options.hold {
            self.with("hold", "on");
        }
        if options.gdb.is_some() {
            self.with("debug", "on");
        }
        for (key, value) in &options.emulator_option {
            self.with(key, value);
        }
        if let Some(port) = options.gdb {
            self.add("-gdb", format!("tcp:127.0.0.1:{port}"));
        }
        if options.gdb_wait {
            self.0.push("-S".into());
        }
        self.socket("control", wiring.control)
            .add("-object", "monitor-qmp,id=qmp,chardev=control");
    }

    fn serial_ports(&mut self, wiring: &Wiring) {
        self.socket("console", wiring.console)
            .add("-serial", "chardev:console");
        if let Some(rescue) = wiring.rescue {
            self.socket("rescue", rescue)
                .add("-serial", "chardev:rescue");
        }
        if let Some(agent) = wiring.agent {
            // Each possible port costs the guest two queues to set up.
            self.socket("agent", agent)
                .add("-device", "virtio-serial-pci,max_ports=2")
                .add("-device", "virtserialport,chardev=agent")
                .with("name", PORT_NAME);
        }
    }

    fn storage(&mut self, options: &RunOptions) {
        if let Some(disk) = &options.disk {
            let driver = if disk.is_file() {
                "file"
            } else {
                "host_device"
            };
            self.add("-blockdev", "node-name=disk,driver=raw")
                .with("file.driver", driver)
                .with("file.filename", disk)
                .add("-device", "virtio-blk-pci,drive=disk,num-queues=1");
        }
        if let Some(folder) = &options.share {
            self.folder(SHARE_TAG, folder, "off");
        }
        if options.host_root {
            self.folder(HOST_ROOT_TAG, Path::new("/"), "on");
        }
    }

    fn folder(&mut self, tag: &str, path: &Path, read_only: &str) {
        self.add("-fsdev", "local,security_model=none,multidevs=remap")
            .with("id", tag)
            .with("path", path)
            .with("readonly", read_only)
            .add("-device", "virtio-9p-pci")
            .with("fsdev", tag)
            .with("mount_tag", tag);
    }

    fn network(&mut self, options: &RunOptions, wiring: &Wiring) {
        let guest = channel::PORT;
        let relay = wiring.relay_port.map(|host| Forward { host, guest });
        let forwards: Vec<_> = relay.iter().chain(&options.forward).collect();
        if forwards.is_empty() && !options.network {
            return;
        }
        self.add("-netdev", "user,id=net,ipv4=on,ipv6=off")
            .with("restrict", if options.network { "off" } else { "on" });
        for Forward { host, guest } in forwards {
            self.with("hostfwd", format!("tcp:127.0.0.1:{host}-:{guest}"));
        }
        self.add("-device", "virtio-net-pci,netdev=net,romfile=");
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::HostAccess;
    use crate::options::tests::parse;

    fn line(words: &[&str]) -> String {
        let boot = Boot {
            emulator: "qemu".into(),
            igvm: "a,b/veil.igvm".into(),
            kernel: None,
            initrd: None,
            host_access: HostAccess::Off,
        };
        let wiring = Wiring {
            events: 3,
            control: 4,
            console: 5,
            agent: None,
            rescue: None,
            relay_port: None,
        };
        let line = build(&parse(words).unwrap(), &boot, &wiring);
        line.join(" ".as_ref()).into_string().unwrap()
    }

    #[test]
    fn a_comma_in_a_path_starts_no_property() {
        let line = line(&["--share", "x,readonly=on,"]);
        assert!(line.contains("file=a,,b/veil.igvm "), "{line}");
        assert!(
            line.contains("path=x,,readonly=on,,,readonly=off"),
            "{line}"
        );
    }

    #[test]
    fn the_network_is_no_wider_than_asked() {
        assert!(!line(&[]).contains("-netdev"));
        let forwarded = line(&["--forward", "8080:80"]);
        assert!(forwarded.contains("restrict=on,hostfwd=tcp:127.0.0.1:8080-:80 "));
        assert!(line(&["--network"]).contains("restrict=off"));
    }
}
