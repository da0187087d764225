//! One build folder of a Linux source tree.

mod options;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

pub use self::options::Options;

pub const SERIES: &str = "6.12";
/// In a tree for building modules: what its kernel was built from.
pub const ORIGIN: &str = "veil-origin.txt";

pub struct Kbuild {
    pub source: PathBuf,
    pub output: PathBuf,
}

/// Runs a program quietly, and returns its standard output.
pub fn run(command: &mut Command) -> Result<String> {
    let name = command.get_program().display().to_string();
    let output = command.stdin(Stdio::null()).output();
    let output = output.with_context(|| format!("cannot start {name}"))?;
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    ensure!(output.status.success(), "{name} failed:\n{stdout}{stderr}");
    Ok(stdout.trim().into())
}

impl Kbuild {
    pub fn make(&self) -> Command {
        let mut make = Command::new("make");
        make.current_dir(&self.source).arg("ARCH=x86_64");
        make.arg(format!("O={}", self.output.display()));
        // The guest's kernel is measured, so it must not depend on who built it, or when.
        make.env("KBUILD_BUILD_TIMESTAMP", "1970-01-01 00:00:00 UTC");
        make.env("KBUILD_BUILD_USER", "veil");
        make.env("KBUILD_BUILD_HOST", "veil");
        make.env("KBUILD_BUILD_VERSION", "1");
        make
    }

    pub fn version(&self, tarball: &Path) -> Result<String> {
        let path = tarball.display();
        ensure!(
            self.source.join("Kbuild").exists(),
            "{path} is not a tarball of Linux's source"
        );
        let version = run(self.make().args(["-s", "kernelversion"]))?;
        ensure!(
            version.starts_with(&format!("{SERIES}.")),
            "{path} holds Linux {version}, but Veil's patches are for {SERIES}"
        );
        Ok(version)
    }

    /// Lays `options` over a whole configuration, or else over tinyconfig, and returns what Kconfig
    /// makes of that. Kbuild tracks each option apart, so it rebuilds only what a change affects.
    pub fn resolve(&self, base: Option<&Options>, options: &Options) -> Result<Options> {
        let config = self.output.join(".config");
        let read = || Options::default().with(".config", &fs::read_to_string(&config)?);
        fs::create_dir_all(&self.output)?;
        let base = match base {
            Some(base) => base.clone(),
            None => run(self.make().arg("tinyconfig")).and_then(|_| read())?,
        };
        fs::write(&config, base.then(options).text())?;
        run(self.make().arg("olddefconfig"))?;
        read()
    }

    /// The same, but every one of `options` must take effect.
    pub fn configure(&self, base: Option<&Options>, options: &Options) -> Result<()> {
        options.check_honoured(&self.resolve(base, options)?)
    }

    /// Uses the script behind the distributions' kernel header packages, which copies no key.
    pub fn export_headers(&self, out: &Path) -> Result<()> {
        let mut script = Command::new(self.source.join("scripts/package/install-extmod-build"));
        script.env("srctree", &self.source).env("SRCARCH", "x86");
        script.env("CC", "gcc").env("HOSTCC", "gcc");
        run(script.current_dir(&self.output).arg(out))?;
        fs::copy(self.output.join(".config"), out.join(".config"))?;
        Ok(())
    }

    /// The files that `make modules` has made.
    pub fn all_modules(&self) -> Result<Vec<String>> {
        let order = fs::read_to_string(self.output.join("modules.order"))?;
        let stems = order.lines().filter_map(|it| it.strip_suffix(".o"));
        Ok(stems.map(|it| format!("{it}.ko")).collect())
    }

    /// Leaves them in `out`/modules/RELEASE, with the indexes that modprobe reads.
    pub fn export_modules(&self, modules: &[String], out: &Path) -> Result<()> {
        let release = fs::read_to_string(self.output.join("include/config/kernel.release"))?;
        let folder = out.join("lib/modules").join(release.trim());
        fs::create_dir_all(&folder)?;
        let mut order = String::new();
        for module in modules {
            let place = folder.join("kernel").join(module);
            fs::create_dir_all(place.parent().unwrap_or(&folder))?;
            let mut copy = Command::new("objcopy");
            run(copy
                .arg("--strip-debug")
                .args([self.output.join(module), place]))?;
            order += &format!("kernel/{module}\n");
        }
        fs::write(folder.join("modules.order"), order)?;
        for name in ["modules.builtin", "modules.builtin.modinfo"] {
            fs::copy(self.output.join(name), folder.join(name))?;
        }
        let mut depmod = Command::new("depmod");
        depmod.env("PATH", "/usr/sbin:/sbin:/usr/bin");
        run(depmod.arg("--basedir").arg(out).arg(release.trim()))?;
        fs::rename(out.join("lib/modules"), out.join("modules"))?;
        Ok(fs::remove_dir(out.join("lib"))?)
    }
}
