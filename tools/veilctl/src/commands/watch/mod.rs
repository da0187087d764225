//! `veilctl watch`: reads its config, and checks all that can be checked before any VM answers.

mod config;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use veil_abi::call::Role;
use veil_log_owner::watch::{
    self, Destination, Errand, Kind, Limits, Node, Rotation, Settings, Syslog, Tls,
};
use veil_verifier::Target;

use self::config::{Config, SinkConfig, TlsChoice, TlsConfig, VmConfig};
use super::print;
use crate::config::values::Parsed;
use crate::delivery::{Courier, Plan, Round};
use crate::files::Limit;
use crate::linux::LinuxOptions;
use crate::project::ProjectOptions;
use crate::sealing_root::Machine;
use crate::target::{TargetOptions, Vm, Waivers};
use veil_igvm::LaunchDigest;

const SYSTEM_AUTHORITIES: &str = "/etc/ssl/certs/ca-certificates.crt";

#[derive(clap::Args)]
pub struct Options {
    /// The file that lists the VMs and the sinks
    #[arg(default_value = "/etc/veil/watch.toml")]
    config: PathBuf,

    /// Check the file and what it names, and exit
    #[arg(long)]
    check: bool,
}

pub fn run(project: &ProjectOptions, options: &Options) -> Result<()> {
    ensure!(
        project.directory.is_none() && project.overrides.is_empty(),
        "-C and --set are for one project; give each VM its `project` and `set` in {}",
        options.config.display()
    );
    ensure!(
        options.config.symlink_metadata().is_ok(),
        "cannot read {}; name the file that lists the VMs, as in `veilctl watch watch.toml`",
        options.config.display()
    );
    let config = Config::load(&options.config)?;
    let folder = std::path::absolute(&options.config)?.with_file_name("");
    let place = |table, name: &Node| format!("{}: [{table}.{name}]", options.config.display());

    let target_options = Vec::from_iter(config.vm.values().map(|vm| {
        [&vm.digests, &vm.deliver_to].map(|digests| vm.target_options(&folder, digests))
    }));
    let (mut targets, mut errands) = (Vec::new(), Vec::new());
    for ((name, vm), [for_log, for_deliveries]) in config.vm.iter().zip(&target_options) {
        let mut open = || {
            targets.push(vm.open(&folder, for_log)?.only_for_the_log());
            errands.extend(vm.errand(name, &folder, for_deliveries)?);
            anyhow::Ok(())
        };
        open().with_context(|| place("vm", name))?;
    }
    let mut sinks = Vec::new();
    for (name, sink) in &config.sink {
        let destination = sink
            .destination(&folder)
            .with_context(|| place("sink", name))?;
        sinks.push(watch::Sink {
            name: name.clone(),
            ahead: sink.ahead,
            destination,
        });
    }
    if options.check {
        for (name, target) in config.vm.keys().zip(&targets) {
            let expected = target.expectations()?;
            for digest in [expected.digest].iter().chain(&expected.other_digests) {
                print(format_args!("{name} {}", hex::encode(digest)))?;
            }
        }
        return Ok(());
    }

    let default = Rotation::default();
    let settings = Settings {
        archives: folder.join(&config.archives),
        rotation: Rotation {
            size: config.rotate_size.as_ref().map_or(default.size, |it| it.0),
            age: (config.rotate_hours.as_ref())
                .map_or(default.age, |it| Duration::from_secs(3600 * it.0 as u64)),
        },
        metrics: config.metrics.0,
        sinks,
    };
    let vms = config.vm.iter().zip(&targets);
    let vms = vms.map(|((name, vm), target)| watch::Vm {
        name: name.clone(),
        target,
        limits: vm.limits(),
    });
    watch::run(&settings, &Vec::from_iter(vms), errands)
}

impl VmConfig {
    fn target_options(&self, folder: &Path, digests: &[Parsed<LaunchDigest>]) -> TargetOptions {
        let paths = |paths: &[PathBuf]| paths.iter().map(|it| folder.join(it)).collect();
        TargetOptions {
            connect: Some(self.connect.0.clone()),
            rescue: false,
            key: self.key.as_ref().map(|it| folder.join(it)),
            digest: digests.iter().map(|it| it.0).collect(),
            trust_emulator: self.trust_emulator,
            allow_debug: self.allow_debug,
            waivers: Waivers {
                allow_host_access: self.allow_host_access,
                allow_unverified_root: self.allow_unverified_root,
                allow_unchecked_boot: self.allow_unchecked_boot,
                allow_unknown_settings: self.allow_unknown_settings,
                allow_outdated_platform: self.allow_outdated_platform,
                no_revocation_check: self.no_revocation_check,
            },
            certs: paths(&self.certs),
            crl: paths(&self.crls),
            key_service: self.key_service.as_ref().map(|it| it.0.clone()),
            linux: LinuxOptions {
                kernel: None,
                initrd: None,
            },
        }
    }

    fn open<'a>(&self, folder: &Path, options: &'a TargetOptions) -> Result<Vm<'a>> {
        ensure!(
            self.project.is_some() || (self.key.is_some() && !self.digests.is_empty()),
            "give `project`, or both `digests` and `key`"
        );
        let folder = folder.join(self.project.as_deref().unwrap_or(Path::new("")));
        ensure!(
            folder.is_dir(),
            "project: {} is not a folder",
            folder.display()
        );
        let overrides = self.set.iter().map(|it| it.0.clone()).collect();
        let vm = Vm::new(
            &ProjectOptions {
                directory: Some(folder),
                overrides,
            },
            options,
        )?;
        vm.expectations()?;
        ensure!(
            vm.role()? != Some(Role::Reader),
            "key: it is a reader's, and only the owner's may trim"
        );
        Ok(vm)
    }

    /// The deliveries to this VM, if it has a project.
    fn errand<'a>(
        &self,
        name: &Node,
        folder: &Path,
        options: &'a TargetOptions,
    ) -> Result<Option<Errand<'a>>> {
        if self.project.is_none() {
            ensure!(self.deliver_to.is_empty(), "`deliver_to` needs a `project`");
            return Ok(None);
        }
        let target = self.open(folder, options);
        let target =
            target.context("the image that gets deliveries, unless `deliver_to` names it")?;
        let target = target.for_deliveries();
        let Some(plan) = Plan::new(target.project(), name.clone())? else {
            return Ok(None);
        };
        if plan.has_recipients() {
            let machine = match self.trust_emulator {
                true => "for the emulator",
                false => "for hardware, since `trust_emulator` is not set",
            };
            plan.check(Machine::new(self.trust_emulator))
                .context(machine)?;
        }
        let mut courier = Courier::new(plan);
        let round = move |tell: &mut dyn FnMut(Kind, String)| match courier.round(&target, tell) {
            Round::Attended | Round::Away => Duration::from_millis(200),
            // Each of these rounds costs the VM a handshake.
            Round::Ended | Round::Refused => Duration::from_secs(2),
        };
        Ok(Some(Errand {
            vm: name.clone(),
            round: Box::new(round),
        }))
    }

    fn limits(&self) -> Limits {
        let default = Limits::default();
        let seconds = |it: &config::Seconds| Duration::from_secs(it.0 as u64);
        Limits {
            silence: self.silence.as_ref().map_or(default.silence, seconds),
            boot: self.boot_time.as_ref().map_or(default.boot, seconds),
        }
    }
}

impl SinkConfig {
    fn destination(&self, folder: &Path) -> Result<Destination> {
        ensure!(
            self.file.is_some() != self.syslog.is_some(),
            "give either `file` or `syslog`"
        );
        let Some(address) = &self.syslog else {
            ensure!(
                self.tls.is_none() && self.max_message.is_none(),
                "`tls` and `max_message` are for `syslog`"
            );
            return Ok(Destination::File(
                folder.join(self.file.as_deref().unwrap_or(Path::new(""))),
            ));
        };
        // Audit records cross a network in the clear only if the config says so.
        let default = TlsChoice((!address.is_loopback()).then(TlsConfig::default));
        let tls = self.tls.as_ref().unwrap_or(&default).0.as_ref();
        let tls = tls.map(|it| it.load(folder, address.host()));
        Ok(Destination::Syslog(Syslog {
            address: address.0.clone(),
            tls: tls.transpose().context("tls")?,
            max_message: self
                .max_message
                .as_ref()
                .map_or(Syslog::MAX_MESSAGE, |it| it.0 as usize),
            settling_time: Syslog::SETTLING_TIME,
        }))
    }
}

impl TlsConfig {
    fn load(&self, folder: &Path, host: &str) -> Result<Tls> {
        let read = |path: &PathBuf| -> Result<String> {
            let text = Limit::TEXT.read_text(&folder.join(path))?;
            Ok(text.lines().flat_map(|line| [line.trim(), "\n"]).collect())
        };
        ensure!(
            self.certificate.is_some() == self.key.is_some(),
            "give both `certificate` and `key`, or neither"
        );
        let authorities = read(self.ca.as_ref().unwrap_or(&SYSTEM_AUTHORITIES.into()))?;
        let chain = self.certificate.as_ref().map(read).transpose()?;
        let key = self.key.as_ref().map(read).transpose()?;
        Tls::new(
            self.name.as_deref().unwrap_or(host),
            &authorities,
            chain.as_deref().zip(key.as_deref()),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn syslog_crosses_a_network_in_the_clear_only_if_the_config_says_so() {
        for (text, has_tls) in [
            ("syslog = 'siem.example:514'", true),
            ("syslog = 'siem.example:514'\ntls = false", false),
            ("syslog = '[::1]:514'", false),
            ("syslog = 'localhost:514'\ntls = true", true),
        ] {
            let sink: SinkConfig = toml::from_str(text).unwrap();
            let Destination::Syslog(syslog) = sink.destination(Path::new("")).unwrap() else {
                panic!("{text} is not syslog");
            };
            assert_eq!(syslog.tls.is_some(), has_tls, "{text}");
        }
    }
}
