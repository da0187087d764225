//! The data of pipes and socket pairs.
//!
//! Linux has a real pipe or pair for each, through which it carries a zero byte, a *token*, for each
//! byte here. So waiting, polling and capacity are Linux's own. A writer stages its bytes, has Linux
//! take the tokens, and then withdraws what Linux did not take. A reader gets tokens from Linux, and
//! then takes as many bytes. Linux can delay data that way, but not read, change or repeat it.

use alloc::collections::VecDeque;
use alloc::vec::Vec;

use crate::errno::{EPIPE, Result};
use crate::members::Target;
use crate::{Family, Id};

/// As Linux's `SCM_MAX_FD`.
pub const MAX_RIGHTS: usize = 253;

/// A pipe's side 0 reads, and its side 1 writes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct End {
    pub channel: Id,
    pub side: usize,
    pub is_socket: bool,
    pub keeps_messages: bool,
    /// It is a datagram socket, which can send to others too.
    pub takes_addresses: bool,
}

/// One thread at a time may write to an end, so that Linux's order is the order here. That goes for
/// reading a socket too, where Linux's descriptors must meet their message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    Reading,
    Writing,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Taken {
    /// Of a whole message, though less may have been copied.
    pub size: usize,
    /// How many rights came with it. The member now holds those that are not 0.
    pub rights: usize,
}

#[derive(Default)]
pub struct Channel {
    /// By the side that reads.
    ways: [Way; 2],
    /// The opening of each side, or 0 once that is closed.
    openings: [Id; 2],
    /// An end has been handed out. All that follows the bytes that are here goes through Linux.
    is_plain: bool,
}

#[derive(Default)]
struct Way {
    bytes: VecDeque<u8>,
    /// The position of the first of `bytes` in all that was ever written.
    start: u64,
    /// One for each message, and for each write that has rights.
    marks: VecDeque<Mark>,
    /// The position of the write that is under way, and whether its mark is still here.
    staged: Option<(u64, bool)>,
    /// The members whose turn it is, or 0.
    turns: [Id; 2],
    is_shut: bool,
}

struct Mark {
    position: u64,
    size: usize,
    /// Openings, with 0 for a descriptor that is Linux's.
    rights: Vec<Id>,
}

impl End {
    fn way(self, turn: Turn) -> usize {
        self.side ^ usize::from(turn == Turn::Writing)
    }
}

impl Way {
    fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }

    fn is_idle(&self) -> bool {
        self.bytes.is_empty() && self.marks.is_empty() && self.staged.is_none()
    }

    fn copy(&self, into: &mut [u8]) {
        let (front, back) = self.bytes.as_slices();
        let (first, second) = into.split_at_mut(front.len().min(into.len()));
        first.copy_from_slice(&front[..first.len()]);
        second.copy_from_slice(&back[..second.len()]);
    }
}

impl Family {
    /// Returns each side's opening. The ends are `like` but for their channel and side.
    pub fn make_channel(&mut self, member: Id, like: End) -> Result<[(Id, End); 2]> {
        let channel = self.new_id();
        let ends = [0, 1].map(|side| End {
            channel,
            side,
            ..like
        });
        let mut open = |side: usize| self.open(member, Target::End(ends[side]), 0);
        let openings = [open(0)?, open(1)?];
        self.channels.entry(channel).or_default().openings = openings;
        Ok([0, 1].map(|side| (openings[side], ends[side])))
    }

    fn way(&mut self, end: End, turn: Turn) -> Result<&mut Way> {
        let channel = self.channels.get_mut(&end.channel).ok_or(EPIPE)?;
        Ok(&mut channel.ways[end.way(turn)])
    }

    /// Returns the rights that were on their way to it.
    pub(crate) fn close_end(&mut self, end: End) -> Vec<Id> {
        let Some(channel) = self.channels.get_mut(&end.channel) else {
            return Vec::new();
        };
        channel.openings[end.side] = 0;
        let marks = channel.ways[end.side].marks.iter_mut();
        let mut rights = Vec::from_iter(marks.flat_map(|it| core::mem::take(&mut it.rights)));
        if channel.openings == [0; 2] {
            let marks = channel.ways[end.side ^ 1].marks.drain(..);
            rights.extend(marks.flat_map(|it| it.rights));
            self.channels.remove(&end.channel);
        }
        rights
    }

    /// Returns whether the caller has the turn now. If not, it can wait on the channel.
    pub fn take_turn(&mut self, member: Id, end: End, turn: Turn) -> Result<bool> {
        let holder = self.way(end, turn)?.turns[turn as usize];
        if holder != 0 && self.is_alive(holder) {
            return Ok(false);
        }
        self.way(end, turn)?.turns[turn as usize] = member;
        Ok(true)
    }

    pub fn end_turn(&mut self, end: End, turn: Turn) {
        if let Ok(way) = self.way(end, turn) {
            way.turns[turn as usize] = 0;
        }
        self.wake(end.channel);
    }

    pub(crate) fn end_turns(&mut self, member: Id) {
        let mut changed = Vec::new();
        for (id, channel) in &mut self.channels {
            let turns = channel.ways.iter_mut().flat_map(|way| &mut way.turns);
            changed.extend(
                turns
                    .filter(|it| **it == member)
                    .map(|it| *it = 0)
                    .map(|()| *id),
            );
        }
        changed.into_iter().for_each(|channel| self.wake(channel));
    }

    /// Whether what is written from now on goes through Linux.
    pub fn is_plain(&self, end: End) -> bool {
        self.channels
            .get(&end.channel)
            .is_some_and(|it| it.is_plain)
    }

    /// Whether a descriptor of this opening, or with 0 of a file of Linux's, would work outside.
    pub fn can_leave(&self, opening: Id) -> bool {
        self.openings
            .get(&opening)
            .is_none_or(|it| match it.target {
                Target::End(end) => self.is_plain(end),
                _ => false,
            })
    }

    /// For the writer whose turn it is. [`Family::confirm`] must follow.
    pub fn stage(&mut self, end: End, bytes: &[u8], rights: &[Id]) -> Result<()> {
        // The last writer was killed. What no token has claimed by now counts as not written.
        self.confirm(end, None);
        let way = self.way(end, Turn::Writing)?;
        let (position, has_mark) = (way.end(), end.keeps_messages || !rights.is_empty());
        way.staged = Some((position, has_mark));
        way.bytes.extend(bytes);
        if has_mark {
            way.marks.push_back(Mark {
                position,
                size: bytes.len(),
                rights: rights.into(),
            });
        }
        rights.iter().for_each(|it| self.send_off(*it));
        Ok(())
    }

    /// Takes the number of tokens that Linux accepted, or nothing if it refused. Returns how much has
    /// been written, which includes what a reader has taken already, whatever Linux says.
    pub fn confirm(&mut self, end: End, accepted: Option<usize>) -> Option<usize> {
        let Ok(way) = self.way(end, Turn::Writing) else {
            return accepted;
        };
        let (position, has_mark) = way.staged.take()?;
        let (size, read) = (way.end() - position, way.start.saturating_sub(position));
        let written = match accepted {
            _ if end.keeps_messages => (accepted.is_some() || !has_mark).then_some(size),
            Some(count) => Some(read.max(count as u64).min(size)),
            None => (read > 0).then_some(read),
        };
        (way.bytes).truncate((position + written.unwrap_or(0) - way.start) as usize);
        if has_mark && written.is_none_or(|it| it == 0 && !end.keeps_messages) {
            let rights = way.marks.pop_back().map(|it| it.rights);
            self.land(rights.unwrap_or_default());
        }
        written.map(|it| it as usize)
    }

    /// Fills `into` from the stream, or with the start of the next message. Returns nothing if there is
    /// none, so that the tokens were not the family's.
    pub fn take(
        &mut self,
        member: Id,
        end: End,
        into: &mut [u8],
        peeks: bool,
        rights: &mut [Id],
    ) -> Option<Taken> {
        let way = self.way(end, Turn::Reading).ok()?;
        let size = match end.keeps_messages {
            true => way.marks.front()?.size,
            false => Some(into.len().min(way.bytes.len())).filter(|it| *it > 0)?,
        };
        let copied = size.min(into.len());
        way.copy(&mut into[..copied]);
        let reached = way.start + size as u64;
        let marks = match end.keeps_messages {
            true => 1,
            false => way.marks.partition_point(|it| it.position < reached),
        };
        let sent = way
            .marks
            .range(..marks)
            .next()
            .map_or(&[][..], |it| &it.rights);
        let count = sent.len().min(rights.len());
        rights[..count].copy_from_slice(&sent[..count]);
        let mut arrived = Vec::new();
        if !peeks {
            way.bytes.drain(..size);
            way.start = reached;
            arrived.extend(way.marks.drain(..marks).flat_map(|it| it.rights));
            if let Some((_, has_mark)) = &mut way.staged {
                *has_mark &= !way.marks.is_empty();
            }
            if way.bytes.is_empty() {
                way.bytes.shrink_to(128 << 10);
            }
        }
        for right in &mut rights[..count] {
            if self.hold(member, *right).is_err() {
                *right = 0;
            }
        }
        self.land(arrived);
        Some(Taken {
            size,
            rights: count,
        })
    }

    /// For `shutdown`, before Linux learns of it.
    pub fn shut(&mut self, end: End, turn: Turn) {
        if let Ok(way) = self.way(end, turn) {
            way.is_shut = true;
        }
    }

    /// Whether it can be true that this end has reached the end of its stream.
    pub fn may_have_ended(&mut self, end: End) -> bool {
        let is_over = |family: &Self| {
            family.channels.get(&end.channel).is_none_or(|it| {
                let peer = family.openings.get(&it.openings[end.side ^ 1]);
                it.is_plain
                    || it.ways[end.side].is_shut
                    || peer.is_none_or(|it| !it.is_held_by_a_member())
            })
        };
        is_over(self) || {
            self.reap();
            is_over(self)
        }
    }

    /// Drops a write that a killed process had begun, once Linux has no more tokens.
    pub fn drop_unclaimed(&mut self, end: End) {
        let peer = End {
            side: end.side ^ 1,
            ..end
        };
        if self
            .way(peer, Turn::Writing)
            .is_ok_and(|it| it.turns[Turn::Writing as usize] == 0)
        {
            self.confirm(peer, None);
        }
    }

    /// Makes the channel plain, so that a program outside can have this end. Fails if that one would
    /// get tokens, or its bytes could mingle with them.
    pub fn hand_out(&mut self, end: End) -> bool {
        let Some(channel) = self.channels.get_mut(&end.channel) else {
            return true;
        };
        let may = channel.ways[end.side].is_idle() && channel.ways[end.side ^ 1].staged.is_none();
        channel.is_plain |= may;
        may
    }
}
