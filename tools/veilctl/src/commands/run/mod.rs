mod deliver;
mod disks;
mod restart;
mod watch;

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::path::{self, Path, PathBuf};
use std::time::Instant;
use std::{env, process};

use anyhow::{Context, Result, anyhow, ensure};
use veil_launcher::{Boot, End, HostAccess, Private, RunOptions, Services, Watcher};

use super::build::{ImageOptions, check_project};
use super::say;
use crate::bundle::{Bundle, INITRD_FILE, KERNEL_FILE};
use crate::files::{Limit, Output};
use crate::linux::Linux;
use crate::modules::guest::Signatures;
use crate::project::{
    BOOT_FOLDER, DISKS_FOLDER, IMAGE_FILE, Project, ProjectOptions, QEMU, installed,
};
use crate::records::DEFAULT_NAME;
use crate::target::Waivers;
use crate::{image, private};
use veil_log_owner::watch::Node;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    launch: RunOptions,

    #[command(flatten)]
    image: ImageOptions,

    /// Boot this SEV-SNP image, and not the project's
    #[arg(long, value_name = "FILE", conflicts_with = "no_monitor")]
    igvm: Option<PathBuf>,

    /// Boot what `veilctl bundle` wrote, with no project, and start it again after a reboot
    #[arg(long, value_name = "DIR")]
    #[arg(conflicts_with_all = ["igvm", "kernel", "initrd", "no_monitor", "name", "trust_emulator"])]
    bundle: Option<PathBuf>,

    /// Where the encrypted data disks lie; by default veil.disks/NAME, or BUNDLE.disks
    #[arg(long, value_name = "DIR")]
    disk_folder: Option<PathBuf>,

    /// Do not deliver keys, save states or archive the log: leave that to an owner at --port
    #[arg(long)]
    no_watch: bool,

    /// The VM's name. Each name has its own protected directories, and one boot at a time
    #[arg(long, value_name = "NAME", default_value = DEFAULT_NAME, conflicts_with = "no_watch")]
    name: Node,

    #[command(flatten, next_help_heading = "What may get the project's keys")]
    waivers: Waivers,

    /// Under KVM too, accept reports from Veil's emulator, which anyone can forge
    #[arg(long, conflicts_with = "no_watch")]
    trust_emulator: bool,
}

/// A VM that is ready to start.
struct Launch {
    files: Bundle,
    /// Where `--print-command` puts those.
    folder: PathBuf,
    disk_folder: PathBuf,
    host_access: HostAccess,
    services: Option<Services>,
    private: Private,
    watcher: Option<Watcher>,
}

pub fn run(project: &ProjectOptions, mut options: Options) -> Result<u8> {
    options.launch.restart |= options.bundle.is_some() && options.launch.command.is_empty();
    options.launch.earlier_boots = restart::earlier_boots();
    let launch = match &options.bundle {
        Some(folder) => of_bundle(project, folder, &options.launch)?,
        None => of_project(project, &options)?,
    };
    let folder = options.disk_folder.as_ref().unwrap_or(&launch.disk_folder);
    let disks = disks::attach(&launch.files.data_disks, folder, &mut options.launch)?;
    let started = Instant::now();
    let end = launch.start(&options.launch);
    let lacks_a_disk = !options.launch.print_command && disks.remove_unused();
    match end? {
        End::Status(0) if lacks_a_disk => Ok(1),
        End::Status(status) => Ok(status),
        End::Reboot => {
            say("the guest rebooted, and starts again");
            Err(restart::again(started.elapsed()))
        }
    }
}

fn of_bundle(project: &ProjectOptions, folder: &Path, options: &RunOptions) -> Result<Launch> {
    ensure!(
        project.directory.is_none() && project.overrides.is_empty(),
        "-C and --set cannot change a bundle; give them to `veilctl bundle`"
    );
    let files = Bundle::read(folder).context("--bundle")?;
    let image = watch::read_image(&files.igvm)?;
    if let Some((services, blocks)) = &image {
        watch::check_trimmed(options, services, *blocks, anyhow!("a bundle has no key"))?;
    }
    Ok(Launch {
        folder: folder.join(BOOT_FOLDER),
        // Beside the bundle, so that replacing that cannot lose them.
        disk_folder: path::absolute(folder)?
            .components()
            .collect::<PathBuf>()
            .with_added_extension("disks"),
        host_access: match files.has_host_access {
            true => HostAccess::Unknown,
            false => HostAccess::Off,
        },
        files,
        services: image.map(|it| it.0),
        private: Private::default(),
        watcher: None,
    })
}

fn of_project(project_options: &ProjectOptions, options: &Options) -> Result<Launch> {
    let project = Project::open_or_default(project_options)?;
    if options.igvm.is_none() {
        check_project(&project, options.image.monitor())?;
    }
    let linux = Linux::load(&project, &options.image.linux)?;
    let private = private::of_project(&project, &linux, &options.launch)?;
    let igvm = match &options.igvm {
        Some(path) => {
            let igvm = Limit::IMAGE.read(path)?;
            veil_igvm::check(&igvm).with_context(|| path.display().to_string())?;
            igvm
        }
        None => image::build(&project, &linux, options.image.monitor())?.igvm,
    };
    let image = watch::read_image(&igvm)?;
    let host_access = match (&options.igvm, project.config.guest.host_access) {
        (None, false) => HostAccess::Off,
        (None, true) if linux.is_default && !project.config.has_root_disk() => HostAccess::On,
        _ => HostAccess::Unknown,
    };
    let wish = watch::Wish {
        project: &project,
        options,
        is_default_guest: host_access == HostAccess::On,
        has_own_kernel: linux.patched.is_some(),
    };
    let watcher = match image.as_ref().filter(|_| !options.launch.print_command) {
        Some((services, blocks)) => wish.watcher(services, *blocks)?,
        None => None,
    };
    if project_options.overrides.is_empty()
        && options.boots_the_project_as_it_is()
        && let Err(error) = save(&project, &igvm, &linux, options.launch.force)
    {
        say(format_args!(
            "warning: what `veilctl build` writes was not refreshed: {error:#}"
        ));
    }
    Ok(Launch {
        files: Bundle::of_project(&project, igvm, linux)?,
        folder: project.path(BOOT_FOLDER),
        disk_folder: project.path(DISKS_FOLDER).join(options.name.as_ref()),
        host_access,
        services: image.map(|it| it.0),
        private,
        watcher,
    })
}

impl Launch {
    fn start(self, options: &RunOptions) -> Result<End> {
        let (files, folder) = (self.files, path::absolute(self.folder)?);
        let mut snapshots = Vec::new();
        let mut keep = |name: &str, bytes: Vec<u8>| -> Result<PathBuf> {
            if options.print_command {
                fs::create_dir_all(&folder).with_context(|| folder.display().to_string())?;
                // The folder is veilctl's own, but a link in it leads to a file that is not.
                let path = folder.join(name);
                ensure!(
                    !path.is_symlink(),
                    "{} is a link; remove it",
                    path.display()
                );
                Output::claim(&path, true, Limit::LARGE, name, |_| true)?.write(&bytes)?;
                return Ok(path);
            }
            Ok(snapshots.push_mut(Snapshot::new(&bytes[..])?).path())
        };
        // `cp` and `scp` write a new bundle into the very file that a running VM reads.
        let root_copy = files.root_disk.as_ref().filter(|_| !options.print_command);
        let root_copy = root_copy.map(|it| Snapshot::new(File::open(it)?));
        let root_copy = root_copy.transpose()?;
        let initrd = Some(files.initrd).filter(|bytes| !bytes.is_empty());
        let boot = Boot {
            emulator: installed(QEMU)?,
            policy: veil_igvm::policy(&files.igvm)?,
            igvm: keep(IMAGE_FILE, files.igvm)?,
            kernel: Some(keep(KERNEL_FILE, files.kernel)?),
            initrd: initrd.map(|bytes| keep(INITRD_FILE, bytes)).transpose()?,
            root_disk: root_copy.as_ref().map(Snapshot::path).or(files.root_disk),
            uefi_command_line: files.uefi_command_line,
            host_access: self.host_access,
            services: self.services,
            private: self.private,
        };
        if options.print_command {
            let line = veil_launcher::shell_command(options, &boot, &folder)?;
            io::stdout().write_all(&[&line[..], b"\n"].concat())?;
            return Ok(End::Status(0));
        }
        veil_launcher::run(options, &boot, self.watcher)
    }
}

fn save(project: &Project, igvm: &[u8], linux: &Linux, force: bool) -> Result<()> {
    let image = image::claim(&project.path(IMAGE_FILE), force)?;
    if let Some(signatures) = &linux.signatures {
        signatures.save(Signatures::claim(project, force)?)?;
    }
    image.write(igvm)
}

impl Options {
    fn boots_the_project_as_it_is(&self) -> bool {
        let linux = &self.image.linux;
        !self.image.no_monitor
            && [&self.igvm, &linux.kernel, &linux.initrd]
                .iter()
                .all(|it| it.is_none())
    }
}

/// The very bytes that were measured, in a file with no name: no other run or build can change
/// it, and it is gone however this process ends.
struct Snapshot(File);

impl Snapshot {
    fn new(mut source: impl Read) -> Result<Self> {
        let copy = |mut file| io::copy(&mut source, &mut file).map(|_| Self(file));
        let failure = || format!("cannot write a file in {}", env::temp_dir().display());
        tempfile::tempfile().and_then(copy).with_context(failure)
    }

    fn path(&self) -> PathBuf {
        format!("/proc/{}/fd/{}", process::id(), self.0.as_raw_fd()).into()
    }
}
