//! Makes a Debian package of a root folder. The same files always give the same package.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use veil_kbuild::run;

/// No file that Veil packs is newer than this: 1 January 2026. A password that was set at 0 would
/// have expired.
pub const EPOCH: &str = "1767225600";
const VERSION: &str = env!("CARGO_PKG_VERSION");

pub struct Deb<'a> {
    pub name: &'a str,
    pub section: &'a str,
    /// The summary, then the lines of the long description.
    pub description: &'a [&'a str],
    /// Further lines of the control file.
    pub fields: &'a [String],
}

impl Deb<'_> {
    pub fn file_name(&self) -> String {
        format!("{}_{VERSION}_amd64.deb", self.name)
    }

    /// Adds the control file to `root`, and gives its files the modes that they will be installed with.
    pub fn build(&self, root: &Path, out: &Path) -> Result<()> {
        let mut find = Command::new("find");
        let sizes = run(find.arg(root).args(["!", "-type", "d", "-printf", "%s\n"]))?;
        let bytes: u64 = sizes.lines().map(str::parse::<u64>).sum::<Result<_, _>>()?;
        let control = format!(
            "Package: {}\nVersion: {VERSION}\nArchitecture: amd64\nMaintainer: The Veil developers\n\
             Section: {}\nPriority: optional\nInstalled-Size: {}\n{}Description: {}\n",
            self.name,
            self.section,
            bytes.div_ceil(1024),
            String::from_iter(self.fields.iter().map(|field| format!("{field}\n"))),
            self.description.join("\n "),
        );
        fs::create_dir_all(root.join("DEBIAN"))?;
        fs::write(root.join("DEBIAN/control"), control)?;
        let mut chmod = Command::new("chmod");
        run(chmod.args(["-R", "a+rX,go-w,ug-s"]).arg(root))?;

        let mut dpkg = Command::new("dpkg-deb");
        dpkg.env("SOURCE_DATE_EPOCH", EPOCH);
        dpkg.args(["--root-owner-group", "-Zgzip", "-z6", "--build"]);
        run(dpkg.args([root, out])).map(drop)
    }
}
