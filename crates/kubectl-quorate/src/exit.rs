//! How a command ends.

pub const HELP: &str = "\
Exit codes:
  0  Done, and nothing needs attention
  1  It could not be done or found out
  2  The command line is wrong
  3  Bad news: something needs attention, a snapshot is damaged, or a backup or restore failed
  4  The wait timed out, and the work goes on";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Code(pub u8);

impl Code {
    pub const DONE: Self = Self(0);
    pub const ERROR: Self = Self(1);
    pub const USAGE: Self = Self(2);
    pub const BAD_NEWS: Self = Self(3);
    pub const TIMED_OUT: Self = Self(4);
    pub const INTERRUPTED: Self = Self(130);
}

pub type Outcome<T = Code> = Result<T, Failure>;

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub code: Code,
    pub message: String,
}

impl Failure {
    pub fn new(message: impl Into<String>) -> Self {
        Self { code: Code::ERROR, message: message.into() }
    }

    pub fn usage(message: impl Into<String>) -> Self {
        Self { code: Code::USAGE, message: message.into() }
    }

    pub fn bad_news(message: impl Into<String>) -> Self {
        Self { code: Code::BAD_NEWS, message: message.into() }
    }

    /// Stops the work, with no error, once nobody reads its output.
    pub fn unread() -> Self {
        Self { code: Code::DONE, message: String::new() }
    }
}
