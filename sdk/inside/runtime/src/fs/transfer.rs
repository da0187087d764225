//! The ten calls that read and write, as one.

use linux_raw_sys::general::*;
use veil_calls::Call;

use crate::memory::spans::Spans;
use crate::memory::user::View;
use crate::sys::errno::{EINVAL, EOPNOTSUPP, Result, require};

pub const RWF_NOAPPEND: u32 = 0x20;

pub struct Transfer<'a> {
    pub writes: bool,
    pub spans: Spans<'a>,
    /// With none, it is the file's own.
    pub offset: Option<u64>,
    /// The `RWF_` bits.
    pub flags: u32,
}

impl<'a> Transfer<'a> {
    /// Returns nothing for a call that neither reads nor writes.
    pub fn of(call: &Call, view: View<'a>) -> Option<Result<Self>> {
        const KNOWN: u32 =
            RWF_HIPRI | RWF_DSYNC | RWF_SYNC | RWF_NOWAIT | RWF_APPEND | RWF_NOAPPEND;
        let (number, [_, address, count, offset, _, flags]) = (call.number as u32, call.args);
        let spans = match number {
            __NR_read | __NR_write | __NR_pread64 | __NR_pwrite64 => {
                Spans::flat(view, address, count)
            }
            __NR_readv | __NR_writev | __NR_preadv | __NR_pwritev | __NR_preadv2
            | __NR_pwritev2 => Spans::vector(view, address, (count as u32).into()),
            _ => return None,
        };
        let (offset, flags) = match number {
            __NR_read | __NR_write | __NR_readv | __NR_writev => (None, 0),
            __NR_preadv2 | __NR_pwritev2 => ((offset != u64::MAX).then_some(offset), flags as u32),
            _ => (Some(offset), 0),
        };
        let writes = matches!(
            number,
            __NR_write | __NR_writev | __NR_pwrite64 | __NR_pwritev | __NR_pwritev2
        );
        Some(spans.and_then(|spans| {
            let end = offset.unwrap_or(0).saturating_add(spans.left());
            require(end as i64 >= 0, EINVAL)?;
            require(flags & !KNOWN == 0, EOPNOTSUPP)?;
            Ok(Self {
                writes,
                spans,
                offset,
                flags,
            })
        }))
    }
}
