//! QEMU's command line.

use std::ffi::{OsStr, OsString};
use std::net::SocketAddrV4;
use std::os::fd::RawFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use veil_abi::{channel, layout};
use veil_agent_protocol::{HOST_ROOT_TAG, PORT_NAME, SHARE_TAG};

use crate::accel::Platform;
use crate::{Boot, HostAccess, RunOptions, network};

/// The guest's processor, which is the same under KVM as in the emulator. KVM turns the last four
/// on by default. Three of them let the host steer Linux through pages that both share.
const PROCESSOR: &str = "EPYC-Milan,check=off,svm=off,monitor=off,\
                         x2apic=on,kvm-asyncpf=off,kvm-steal-time=off,kvm-pv-eoi=off";

/// QEMU's end of a connection.
pub enum Line {
    /// This leaves no file behind.
    Inherited(RawFd),
    Listening(PathBuf),
    StandardStreams,
}

/// How QEMU is reached.
pub struct Wiring {
    /// Without it, the events go to standard error.
    pub events: Option<RawFd>,
    pub control: Line,
    pub console: Line,
    pub agent: Option<Line>,
    /// With this, the VM is held when Linux ends.
    pub rescue: Option<Line>,
    /// Leads to the guest's relay.
    pub relay: Option<SocketAddrV4>,
}

pub fn build(
    options: &RunOptions,
    boot: &Boot,
    platform: Platform,
    wiring: &Wiring,
) -> Vec<OsString> {
    let mut line = CommandLine(vec!["-nodefaults".into(), "-no-user-config".into()]);
    line.machine(options, boot);
    line.platform(options, boot, platform, wiring);
    line.control(options, wiring);
    line.serial_ports(wiring);
    line.storage(options, boot);
    line.network(options, wiring);
    line.0
}

pub fn for_shell(options: &RunOptions, boot: &Boot, platform: Platform, folder: &Path) -> Vec<u8> {
    let socket = |name| Line::Listening(folder.join(name));
    let wiring = Wiring {
        events: None,
        control: socket("control.sock"),
        console: Line::StandardStreams,
        agent: (boot.host_access != HostAccess::Off).then(|| socket("agent.sock")),
        rescue: options.hold.then(|| socket("rescue.sock")),
        relay: options.port.map(|it| SocketAddrV4::new(options.listen, it)),
    };
    let mut words = vec![boot.emulator.clone().into()];
    words.extend(build(options, boot, platform, &wiring));
    Vec::from_iter(words.iter().map(|word| quote(word.as_bytes()))).join(&b' ')
}

/// Returns a value for one of QEMU's options, which read a doubled comma as part of the text.
pub fn escape_commas(value: &OsStr) -> OsString {
    let parts: Vec<_> = value.as_bytes().split(|&it| it == b',').collect();
    OsString::from_vec(parts.join(&b",,"[..]))
}

fn quote(word: &[u8]) -> Vec<u8> {
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"+,-./:=_".contains(byte);
    if !word.is_empty() && word.iter().all(is_plain) {
        return word.into();
    }
    let parts = Vec::from_iter(word.split(|&byte| byte == b'\''));
    [b"'", &parts.join(&br"'\''"[..])[..], b"'"].concat()
}

struct CommandLine(Vec<OsString>);

impl CommandLine {
    fn add(&mut self, flag: &str, value: impl Into<OsString>) -> &mut Self {
        self.0.extend([flag.into(), value.into()]);
        self
    }

    /// Adds a property to the last value. QEMU reads a doubled comma as part of the text.
    fn with(&mut self, key: &str, value: impl AsRef<OsStr>) -> &mut Self {
        let last = self.0.last_mut().expect("the line is never empty");
        last.push(format!(",{key}="));
        last.push(escape_commas(value.as_ref()));
        self
    }

    fn socket(&mut self, id: &str, line: &Line) -> &mut Self {
        match line {
            Line::Inherited(number) => self.add("-chardev", format!("socket,id={id},fd={number}")),
            Line::Listening(path) => self
                .add("-chardev", format!("socket,id={id},server=on,wait=off"))
                .with("path", path),
            Line::StandardStreams => self.add("-chardev", format!("stdio,id={id}")),
        }
    }

    fn machine(&mut self, options: &RunOptions, boot: &Boot) {
        self.add("-display", "none")
            .add("-cpu", PROCESSOR)
            .add("-smp", options.cpus.to_string())
            .add("-m", format!("{}M", options.memory >> 20))
            .add("-machine", "q35,smm=off,sata=off,smbus=off")
            .with("confidential-guest-support", "snp")
            .with("igvm-cfg", "igvm")
            .add("-global", "apic-common.vapic=off")
            .add("-object", "igvm-cfg,id=igvm")
            .with("file", &boot.igvm);
        for (name, flag, file) in [
            (layout::KERNEL_FILE, "-kernel", &boot.kernel),
            (layout::INITRD_FILE, "-initrd", &boot.initrd),
        ] {
            let Some(file) = file else { continue };
            if boot.uefi_command_line.is_some() {
                self.add(flag, file);
            } else {
                self.add("-fw_cfg", format!("name={name}"))
                    .with("file", file);
            }
        }
        if let Some(line) = &boot.uefi_command_line {
            self.add("-append", line);
        }
    }

    fn platform(&mut self, options: &RunOptions, boot: &Boot, platform: Platform, wiring: &Wiring) {
        if platform == Platform::Kvm {
            self.add("-accel", "kvm")
                .add(
                    "-object",
                    "sev-snp-guest,id=snp,vmpls=on,reduced-phys-bits=1",
                )
                .with("cbitpos", layout::C_BIT.to_string());
            // QEMU begins the launch before it reads the image's own policy.
            if let Some(policy) = boot.policy {
                self.with("policy", format!("{policy:#x}"));
            }
        } else {
            self.add("-accel", "tcg,thread=multi")
                .add("-object", "sev-snp-emulator,id=snp");
        }
        if let Some(events) = wiring.events {
            self.with("events", format!("/proc/self/fd/{events}"));
        }
        if let Some(file) = &options.stats {
            self.with("stats", file);
        }
        if wiring.rescue.is_some() {
            self.with("hold", "on");
        }
        if options.gdb.is_some() {
            self.with("debug", "on");
        }
        for (key, value) in &options.emulator_option {
            self.with(key, value);
        }
    }

    fn control(&mut self, options: &RunOptions, wiring: &Wiring) {
        if let Some(port) = options.gdb {
            self.add("-gdb", format!("tcp:127.0.0.1:{port}"));
        }
        if options.gdb_wait {
            self.0.push("-S".into());
        }
        self.socket("control", &wiring.control)
            .add("-object", "monitor-qmp,id=qmp,chardev=control");
    }

    fn serial_ports(&mut self, wiring: &Wiring) {
        self.socket("console", &wiring.console)
            .add("-serial", "chardev:console");
        if let Some(rescue) = &wiring.rescue {
            self.socket("rescue", rescue)
                .add("-serial", "chardev:rescue");
        }
        if let Some(agent) = &wiring.agent {
            // Each possible port costs the guest two queues to set up.
            self.socket("agent", agent)
                .add("-device", "virtio-serial-pci,max_ports=2")
                .add("-device", "virtserialport,chardev=agent")
                .with("name", PORT_NAME);
        }
    }

    fn storage(&mut self, options: &RunOptions, boot: &Boot) {
        let root = boot.root_disk.iter().map(|it| (it, "on"));
        let disks = root.chain(options.disk.iter().map(|it| (it, "off")));
        for (number, (disk, read_only)) in disks.enumerate() {
            let name = format!("disk{number}");
            let driver = if disk.is_file() {
                "file"
            } else {
                "host_device"
            };
            self.add("-blockdev", "driver=raw")
                .with("node-name", &name)
                .with("read-only", read_only)
                .with("file.driver", driver)
                .with("file.filename", disk)
                .add("-device", "virtio-blk-pci,num-queues=1")
                .with("drive", name);
            if let Some(serial) = options.disk_names.get(disk) {
                self.with("serial", serial);
            }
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
        let relay = wiring.relay.map(|host| (host, channel::PORT));
        let forwarded = options.forward.iter();
        let forwarded = forwarded.map(|it| (SocketAddrV4::new(options.listen, it.host), it.guest));
        let forwards = Vec::from_iter(relay.into_iter().chain(forwarded));
        // The guest gives its first card fixed addresses, so the tap's is always the second.
        if forwards.is_empty() && !options.network && options.tap.is_none() {
            return;
        }
        self.add("-netdev", "user,id=net,ipv4=on,ipv6=off")
            .with("restrict", if options.network { "off" } else { "on" });
        for (host, guest) in forwards {
            self.with("hostfwd", format!("tcp:{host}-:{guest}"));
        }
        self.add("-device", "virtio-net-pci,netdev=net,romfile=");
        if let Some(tap) = &options.tap {
            let mac = options.mac.unwrap_or_else(|| network::default_mac(tap));
            self.add("-netdev", "tap,id=tap,script=no,downscript=no")
                .with("ifname", tap)
                .add("-device", "virtio-net-pci,netdev=tap,romfile=")
                .with("mac", mac.map(|it| format!("{it:02x}")).join(":"));
        }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use std::process::Command;

    use super::*;
    use crate::options::tests::parse;

    pub(crate) fn boot() -> Boot {
        Boot {
            emulator: "qemu".into(),
            igvm: "a,b/veil.igvm".into(),
            policy: Some(0x3_0133),
            kernel: None,
            initrd: None,
            root_disk: None,
            uefi_command_line: None,
            host_access: HostAccess::Off,
            services: None,
            private: Default::default(),
        }
    }

    fn line_on(platform: Platform, words: &[&str]) -> String {
        let line = for_shell(&parse(words).unwrap(), &boot(), platform, "run".as_ref());
        String::from_utf8(line).unwrap()
    }

    fn line(words: &[&str]) -> String {
        line_on(Platform::Emulator, words)
    }

    #[test]
    fn kvm_gets_the_images_policy_and_c_bit() {
        let line = line_on(Platform::Kvm, &["--hold"]);
        assert!(
            line.contains("cbitpos=51,policy=0x30133,hold=on "),
            "{line}"
        );
        assert!(
            !line.contains("tcg") && !line.contains("emulator"),
            "{line}"
        );
    }

    #[test]
    fn kvm_gives_no_paravirtual_feature_that_the_emulator_lacks() {
        let line = line_on(Platform::Kvm, &[]);
        for feature in ["kvm-asyncpf", "kvm-steal-time", "kvm-pv-eoi"] {
            assert!(line.contains(&format!(",{feature}=off")), "{line}");
        }
    }

    #[test]
    fn a_shell_reads_a_quoted_word_back() {
        for word in ["plain", "", "it's $HOME `x` *\n"] {
            let script = [b"printf '[%s]' ", &quote(word.as_bytes())[..]].concat();
            let mut shell = Command::new("sh");
            let output = shell.arg("-c").arg(OsString::from_vec(script)).output();
            assert_eq!(output.unwrap().stdout, format!("[{word}]").as_bytes());
        }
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
        let listening = line(&["--listen", "0.0.0.0", "--port", "7411", "--gdb", "1234"]);
        assert!(listening.contains("hostfwd=tcp:0.0.0.0:7411-:7411 "));
        assert!(listening.contains("-gdb tcp:127.0.0.1:1234 "));
    }

    #[test]
    fn each_tap_has_an_address_of_its_own_that_lasts() {
        let mac = |words: &[&str]| line(words).rsplit_once(",mac=").unwrap().1.to_owned();
        assert_eq!(mac(&["--tap", "web"]), mac(&["--tap", "web"]));
        assert_ne!(mac(&["--tap", "web"]), mac(&["--tap", "db"]));
        network::parse_mac(&mac(&["--tap", "web"])).unwrap();
        let given = mac(&["--tap", "web", "--mac", "52:54:0:A:b:c"]);
        assert_eq!(given, "52:54:00:0a:0b:0c");
    }
}
