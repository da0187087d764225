//! The user's terminal, while the guest's pty stands in for it.

use std::env;
use std::io::{IsTerminal, stderr, stdin, stdout};

use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use veil_agent_protocol::{Terminal, WindowSize};

/// A pty merges and rewrites the streams, so one is used only if none of them is redirected.
pub fn describe() -> Option<Terminal> {
    let interactive = stdin().is_terminal() && stdout().is_terminal() && stderr().is_terminal();
    Some(Terminal {
        size: size().filter(|_| interactive)?,
        name: env::var_os("TERM").unwrap_or("dumb".into()),
    })
}

pub fn size() -> Option<WindowSize> {
    let size = tcgetwinsize(stdout()).ok()?;
    Some(WindowSize {
        rows: size.ws_row,
        columns: size.ws_col,
    })
}

/// While this lives, every key goes to the guest.
pub struct RawMode(Termios);

impl RawMode {
    pub fn enter() -> Option<Self> {
        let saved = tcgetattr(stdin()).ok()?;
        let mut raw = saved.clone();
        raw.make_raw();
        tcsetattr(stdin(), OptionalActions::Now, &raw).ok()?;
        Some(Self(saved))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = tcsetattr(stdin(), OptionalActions::Now, &self.0);
    }
}
