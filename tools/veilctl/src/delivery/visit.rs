//! One connection to one boot, which has passed the whole verdict.

use std::collections::HashMap;
use std::mem;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use veil_abi::call::{SERVICE_ENC, SERVICE_HANDOVER};
use veil_abi::enc::owner::*;
use veil_abi::handover;
use veil_files::{State, StateBytes};
use veil_log_owner::watch::Kind;
use veil_verifier::{Connection, Error, printable};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::disks::Stage;
use super::plan::Secret;
use super::{Plan, TIMEOUT, calls};
use crate::records::{self, Approvals, Boots, Cache, Directory, Tenure};

type Troubles = Vec<(Kind, String)>;

pub struct Visit {
    vm: Connection,
    epoch: String,
    /// The records of the VM's name.
    folder: PathBuf,
    has_name: bool,
    is_revoked: bool,
    /// As the VM last heard of them.
    approvals: Option<Approvals>,
    /// The secrets that it has got, by their enclaves and names.
    given: Vec<(Option<Addressee>, String)>,
    /// One for each disk of the plan.
    disks: Vec<Stage>,
    /// Linux has been told that it has all its secrets.
    is_linux_served: bool,
    has_root: bool,
    /// The VM's count of settled states, as far as they are saved.
    saved: u64,
    /// What each state's file held when it last agreed with the VM.
    agreed: HashMap<(String, [u8; 32]), StateBytes>,
    approvals_file: Cache<Approvals>,
    state_files: Cache<State>,
}

/// Goes on after a failure that concerns one item, but not after the connection has broken.
fn note<T>(result: Result<T>, troubles: &mut Troubles) -> Result<Option<T>> {
    match result {
        Err(error) if !error.downcast_ref().is_some_and(Error::is_link_failure) => {
            troubles.push((Kind::Delivery, format!("{error:#}")));
            Ok(None)
        }
        result => result.map(Some),
    }
}

impl Visit {
    pub fn new(mut vm: Connection, plan: &Plan) -> Result<Self> {
        calls::check_role(&vm)?;
        calls::check_not_debug(&vm)?;
        vm.set_timeout(TIMEOUT);
        Ok(Self {
            epoch: hex::encode(vm.attested().epoch()),
            folder: plan.records.of_vm(calls::machine(&vm), &plan.name)?,
            vm,
            has_name: false,
            is_revoked: false,
            approvals: None,
            given: Vec::new(),
            disks: vec![Stage::default(); plan.disks.len()],
            is_linux_served: false,
            has_root: false,
            saved: 0,
            agreed: HashMap::new(),
            approvals_file: Cache::default(),
            state_files: Cache::default(),
        })
    }

    fn call(&mut self, call: u32, request: &[&[u8]]) -> Result<Vec<u8>> {
        Ok(self.vm.call(SERVICE_ENC, call, &request.concat())?)
    }

    /// Without enclaves a boot keeps no name and has no states.
    fn progress(&mut self, plan: &Plan) -> Result<Progress> {
        if !plan.has_enc {
            let reply = (self.vm).call(SERVICE_HANDOVER, handover::OWNER_HAS_ENDED, &[])?;
            return Ok(Progress {
                has_ended: (reply == [1]).into(),
                ..Progress::new_zeroed()
            });
        }
        let reply = self.call(OWNER_PROGRESS, &[&self.saved.to_le_bytes()])?;
        Progress::read_from_bytes(&reply).map_err(|_| anyhow!("the VM's answer is malformed"))
    }

    /// Returns whether Linux has ended.
    pub fn round(
        &mut self,
        plan: &Plan,
        tenure: &mut Option<Tenure>,
        troubles: &mut Troubles,
    ) -> Result<bool> {
        let progress = self.progress(plan)?;
        let has_ended = progress.has_ended != 0;
        if !self.has_name && !self.give_name(plan, &progress, tenure, troubles)? {
            return Ok(has_ended);
        }
        let approvals = match plan.has_enc {
            true => plan.records.poll_approvals(&mut self.approvals_file)?,
            false => Approvals::default(),
        };
        if let Some(tenure) = tenure
            .as_ref()
            .filter(|_| self.approvals.as_ref() != Some(&approvals))
        {
            self.retire(tenure, &approvals, troubles)?;
        }
        let is_saved = self.keep_states(&approvals, progress.settled != self.saved, troubles)?;
        for (stage, disk) in self.disks.iter_mut().zip(&plan.disks) {
            // A guest that cannot open a disk ends soon after it has said why.
            if has_ended && *stage == Stage::Shut {
                continue;
            }
            let advanced = stage.advance(&mut self.vm, plan, disk);
            note(
                advanced.with_context(|| format!("the disk {disk:?}")),
                troubles,
            )?;
        }
        if !has_ended {
            self.deliver(plan, &approvals, troubles)?;
        }
        if self.approvals.replace(approvals).is_none() && plan.has_enc {
            self.call(OWNER_DELIVERED, &[])?;
        }
        if is_saved && self.saved != progress.settled {
            self.saved = progress.settled;
            if has_ended {
                // This lets a held VM go, perhaps before it has answered.
                let _ = self.progress(plan);
            }
        }
        if has_ended {
            tenure.take().map(Tenure::end).transpose()?;
        }
        Ok(has_ended)
    }

    /// Returns whether this boot is the one that has the name, and this process attends it.
    fn give_name(
        &mut self,
        plan: &Plan,
        progress: &Progress,
        tenure: &mut Option<Tenure>,
        troubles: &mut Troubles,
    ) -> Result<bool> {
        let (name, epoch) = (&plan.name, self.epoch.clone());
        let mut refuse = |why: String| {
            let message = format!("the boot {epoch} gets no deliveries: {why}");
            troubles.push((Kind::Clone, message));
            Ok(false)
        };
        let mut padded: VmName = [0; _];
        padded[..name.as_ref().len()].copy_from_slice(name.as_ref().as_bytes());
        let is_named = progress.name != [0; _];
        if is_named && progress.name != padded {
            let other = printable(progress.name.split(|&it| it == 0).next().unwrap_or(&[]));
            return refuse(format!("it is the VM {other}, and not {name}"));
        }
        let boots = Boots::read(&self.folder)?;
        let is_current = boots
            .as_ref()
            .is_some_and(|it| it.current.as_ref() == Some(&epoch));
        if boots
            .as_ref()
            .is_some_and(|it| it.replaced.contains(&epoch))
        {
            if !mem::replace(&mut self.is_revoked, true) {
                calls::tell_handover(&mut self.vm, handover::OWNER_REVOKE)?;
                if plan.has_enc {
                    self.call(OWNER_REVOKE, &[])?;
                }
            }
            return refuse(format!(
                "it still answers, though a later boot has the name {name}. It has been told to forget its keys"
            ));
        }
        if progress.has_ended != 0 && !is_current {
            return Ok(false);
        }
        // Without any records, they were lost or left behind while the VM ran.
        if is_named && !is_current && boots.is_some() {
            return refuse(format!(
                "it has the name {name} from other records than this project's"
            ));
        }
        let held = match tenure.take().filter(|it| it.folder == self.folder) {
            None => Boots::take(&self.folder)?,
            held => held,
        };
        let Some(held) = held else {
            return match is_current {
                true => Ok(false),
                false => refuse(format!(
                    "another boot of the VM {name} is running. Give each VM a name of its own"
                )),
            };
        };
        // Before the VM gets anything, so that a kill cannot leave it with keys and no record.
        tenure.insert(held).begin(&epoch)?;
        if !is_named && plan.has_enc {
            self.call(OWNER_NAME, &[&padded])?;
        }
        self.has_name = true;
        Ok(true)
    }

    /// Shuts out what the approvals have replaced, before anything is given to what took its place.
    fn retire(
        &mut self,
        tenure: &Tenure,
        approvals: &Approvals,
        troubles: &mut Troubles,
    ) -> Result<()> {
        for signer in approvals.values().filter_map(|it| it.signer.as_ref()) {
            self.call(OWNER_RETIRE, &[&signer.holder, signer.version.as_bytes()])?;
        }
        for measurement in tenure.serve(approvals.values().map(|it| it.measurement))? {
            self.call(OWNER_RETIRE, &[&measurement, u32::MAX.as_bytes()])?;
        }
        // Their successors start from their last states.
        let last = self.approvals.clone().unwrap_or_default();
        self.keep_states(&last, true, troubles).map(drop)
    }

    /// Returns whether all are saved.
    fn keep_states(
        &mut self,
        approvals: &Approvals,
        has_news: bool,
        troubles: &mut Troubles,
    ) -> Result<bool> {
        let mut is_saved = true;
        for (name, directory) in approvals.values().flat_map(|it| &it.directories) {
            let kept = self.keep_state(name, directory, has_news);
            let kept = kept.with_context(|| format!("the state of {name:?}"));
            is_saved &= note(kept, troubles)?.is_some();
        }
        Ok(is_saved)
    }

    /// Restores a directory's state if the VM lacks it or the owner has changed its file, and
    /// otherwise saves it.
    fn keep_state(&mut self, name: &str, directory: &Directory, has_news: bool) -> Result<()> {
        let file = self.folder.join(&directory.file);
        let saved = self.state_files.get(&file, records::read_or_begin_state)?;
        let key = (directory.file.clone(), directory.holder);
        let is_agreed = self.agreed.get(&key) == Some(&saved.to_bytes());
        let addressee = Addressee {
            measurement: directory.holder,
            name: calls::parse_name(name).map_err(anyhow::Error::msg)?,
        };
        if !is_agreed && calls::give_state(&mut self.vm, &addressee, saved)? {
            self.agreed.insert(key, saved.to_bytes());
        } else if has_news || !is_agreed {
            let present = calls::fetch_state(&mut self.vm, &addressee)?.unwrap_or(saved);
            ensure!(
                present.sequence() >= saved.sequence(),
                "the VM's is older than the saved one, which stays; restart the VM"
            );
            // The news may have been of another directory.
            if !is_agreed || present != saved {
                records::save_state(&file, present)?;
            }
            self.agreed.insert(key, present.to_bytes());
        }
        Ok(())
    }

    /// Gives what the VM still lacks, so that a failure is tried again in the next round.
    fn deliver(
        &mut self,
        plan: &Plan,
        approvals: &Approvals,
        troubles: &mut Troubles,
    ) -> Result<()> {
        let mut has_linux_all = true;
        for secret in &plan.secrets {
            let Some(addressee) = note(secret.addressee(approvals), troubles)? else {
                continue;
            };
            let given = note(self.give(secret, addressee), troubles)?;
            has_linux_all &= given.is_some() || addressee.is_some();
        }
        if has_linux_all && plan.has_handover && !self.is_linux_served {
            calls::tell_handover(&mut self.vm, handover::OWNER_DELIVERED)?;
            self.is_linux_served = true;
        }
        if let Some(root) = plan.root().filter(|_| !self.has_root) {
            self.has_root = note(calls::give_root(&mut self.vm, root), troubles)?.is_some();
        }
        Ok(())
    }

    fn give(&mut self, secret: &Secret, addressee: Option<Addressee>) -> Result<()> {
        let item = (addressee, secret.name.clone());
        if !self.given.contains(&item) {
            let bytes = secret.read(calls::machine(&self.vm))?;
            match &addressee {
                Some(enclave) => calls::give_secret(&mut self.vm, enclave, &bytes)?,
                None => calls::give_secret_to_linux(&mut self.vm, &secret.name, &bytes)?,
            }
            self.given.push(item);
        }
        Ok(())
    }
}
