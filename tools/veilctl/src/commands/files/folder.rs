//! A protected directory on the owner's own disk, who keeps its state in a file.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use linux_raw_sys::errno::EIO;
use linux_raw_sys::general::{O_NOFOLLOW, O_NONBLOCK};
use veil_files::{Errno, Error, Key, NodeId, Part, State, StateBytes, Storage, Volume};
use zeroize::Zeroizing;

use super::state;
use crate::files;

#[derive(clap::Args)]
pub struct FolderOptions {
    /// The protected directory, as Linux stores it
    folder: PathBuf,

    /// The directory's key
    #[arg(long, value_name = "FILE")]
    key: PathBuf,

    /// Refuse a directory that is older than this state; a change updates the file, or makes it
    #[arg(long, value_name = "FILE")]
    state: Option<PathBuf>,
}

pub struct Folder {
    path: PathBuf,
    /// Holds the lock.
    directory: File,
    state: StateBytes,
}

impl FolderOptions {
    pub fn open(&self) -> Result<(Volume, Folder)> {
        self.open_with(self.state.as_deref())
    }

    /// Has `work` change the directory, which is made if need be.
    pub fn change(&self, work: impl FnOnce(&mut Volume, &mut Folder) -> Result<()>) -> Result<()> {
        fs::create_dir_all(&self.folder)
            .with_context(|| format!("cannot create {}", self.folder.display()))?;
        let known = self.state.as_deref().filter(|file| file.exists());
        let (mut volume, mut folder) = self.open_with(known)?;
        work(&mut volume, &mut folder)?;
        let stored = volume.checkpoint(&mut folder);
        stored.map_err(|error| explain(&self.folder, error))?;
        folder.save_state(self.state.as_deref())
    }

    fn open_with(&self, state: Option<&Path>) -> Result<(Volume, Folder)> {
        let mut volume = Volume::stored(&*read_key(&self.key)?, false);
        let mut folder = Folder::new(&self.folder, state.map(state::read).transpose()?)?;
        let root = volume.find(&mut folder, b"");
        root.map_err(|error| explain(&self.folder, error))?;
        Ok((volume, folder))
    }
}

pub fn read_key(file: &Path) -> Result<Zeroizing<Key>> {
    let bytes = Zeroizing::new(files::Limit::KEY.read(file)?);
    let key = bytes.as_slice().try_into().map_err(|_| {
        let name = file.display();
        anyhow!("{name} is not a key from `veilctl files new-key`, which has 32 bytes")
    })?;
    Ok(Zeroizing::new(key))
}

pub fn explain(name: &Path, error: Error) -> anyhow::Error {
    let error = match error {
        Error::Errno(errno) => anyhow!(io::Error::from_raw_os_error(errno as i32)),
        other => anyhow!(other),
    };
    let name = name.as_os_str().as_encoded_bytes();
    error.context(veil_verifier::printable(name))
}

fn errno(error: io::Error) -> Errno {
    error.raw_os_error().map_or(EIO, i32::unsigned_abs)
}

impl Folder {
    /// The directory in it must descend from `state`.
    pub fn new(path: &Path, state: Option<State>) -> Result<Self> {
        Ok(Self {
            path: path.into(),
            directory: File::open(path)
                .with_context(|| format!("cannot open {}", path.display()))?,
            state: state.map_or([0; _], State::to_bytes),
        })
    }

    pub fn save_state(&self, file: Option<&Path>) -> Result<()> {
        match (file, State::from_bytes(&self.state)) {
            (Some(file), Some(state)) => state::write(file, state),
            _ => Ok(()),
        }
    }

    fn place(&self, part: Part) -> PathBuf {
        self.path.join(part.to_string())
    }

    /// The folder has been in hostile hands, and may hold links or FIFOs.
    fn open(&self, part: Part, to_write: bool) -> io::Result<File> {
        let mut options = File::options();
        options.read(true).write(to_write).create(to_write);
        options.custom_flags((O_NOFOLLOW | O_NONBLOCK) as i32);
        options.open(self.place(part))
    }
}

impl Storage for Folder {
    fn read(&mut self, part: Part, offset: u64, mut into: &mut [u8]) -> Result<usize, Errno> {
        let count = self.open(part, false).and_then(|mut file| {
            file.seek(SeekFrom::Start(offset))?;
            io::copy(&mut file.take(into.len() as u64), &mut into)
        });
        match count {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(0),
            count => count.map(|it| it as usize).map_err(errno),
        }
    }

    fn write(&mut self, part: Part, offset: u64, from: &[u8]) -> Result<(), Errno> {
        let file = self.open(part, true).map_err(errno)?;
        file.write_all_at(from, offset).map_err(errno)
    }

    fn resize(&mut self, part: Part, size: u64) -> Result<(), Errno> {
        let file = self.open(part, true).map_err(errno)?;
        file.set_len(size).map_err(errno)
    }

    fn remove(&mut self, part: Part) -> Result<(), Errno> {
        match fs::remove_file(self.place(part)) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(errno(error)),
            _ => Ok(()),
        }
    }

    fn replace_index(&mut self) -> Result<(), Errno> {
        fs::rename(self.place(Part::NewIndex), self.place(Part::Index)).map_err(errno)
    }

    fn sync(&mut self, part: Part) -> Result<(), Errno> {
        let file = self.open(part, false).map_err(errno)?;
        file.sync_data().map_err(errno)
    }

    fn sync_folder(&mut self) -> Result<(), Errno> {
        self.directory.sync_all().map_err(errno)
    }

    /// Held until the command ends: its state is its own, so no other may write meanwhile.
    fn lock(&mut self) -> Result<(), Errno> {
        self.directory.lock().map_err(errno)
    }

    fn unlock(&mut self) {}

    fn is_open(&mut self, _: NodeId) -> bool {
        false
    }

    fn state(&mut self) -> Result<StateBytes, Errno> {
        Ok(self.state)
    }

    fn swap_state(&mut self, _: &StateBytes, new: &StateBytes) -> Result<(), Errno> {
        self.state = *new;
        Ok(())
    }

    fn random(&mut self, into: &mut [u8]) {
        getrandom::fill(into).expect("the system has random numbers");
    }
}
