//! The one error type of every symwin crate.

use serde::{Deserialize, Serialize};

/// The result of a symwin call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, with the values involved. Its serialised form is for the ranks of one job, and
/// may change between releases.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Error {
    /// The call was refused before it did anything, so what it was made on stays usable.
    #[error("{0}")]
    InvalidArgument(String),

    /// Ranks made different calls where they must make the same one.
    #[error("{message}")]
    Mismatch {
        /// The ranks outside the majority, or all of them where there is none.
        ranks: Vec<usize>,
        /// Who called what.
        message: String,
    },

    /// A wait reached its time limit.
    #[error("{message}")]
    Timeout {
        /// The ranks that did not arrive.
        ranks: Vec<usize>,
        /// The operation, and who was awaited.
        message: String,
    },

    /// A peer that was needed has died or left.
    #[error("{message}")]
    PeerLost {
        /// The ranks that are gone.
        ranks: Vec<usize>,
        /// The operation, and how each peer went.
        message: String,
    },

    /// The operation was aborted or interrupted on purpose.
    #[error("{0}")]
    Aborted(String),

    /// The object has been closed, or belongs to the parent of a forked process.
    #[error("{0}")]
    Closed(String),

    /// A message is larger than the buffer given for it.
    #[error("a message of {message_bytes} bytes does not fit a buffer of {buffer_bytes} bytes")]
    Truncated {
        /// The size of the message.
        message_bytes: usize,
        /// The size of the buffer.
        buffer_bytes: usize,
    },

    /// This machine or this device cannot do what was asked.
    #[error("{0}")]
    Unsupported(String),

    /// A vendor library could not be loaded.
    #[error("cannot load {library}; to get it: {install}\ntried:\n  {}", tried.join("\n  "))]
    MissingLibrary {
        /// The library's name.
        library: String,
        /// Each place tried, with the reason that it failed.
        tried: Vec<String>,
        /// How to install the library.
        install: String,
    },

    /// The operating system or a vendor library reported a failure.
    #[error("{call} failed: {name} ({code}): {text}")]
    Native {
        /// The call that failed.
        call: String,
        /// The native error code.
        code: i64,
        /// The native name of that code.
        name: String,
        /// The native description of that code.
        text: String,
    },
}

impl Error {
    /// The ranks at fault. Empty for errors that blame no rank.
    pub fn ranks(&self) -> &[usize] {
        match self {
            Self::Mismatch { ranks, .. }
            | Self::Timeout { ranks, .. }
            | Self::PeerLost { ranks, .. } => ranks,
            _ => &[],
        }
    }

    /// Wraps the failure of the system call `call`.
    #[doc(hidden)]
    pub fn os(call: impl Into<String>, error: impl Into<std::io::Error>) -> Self {
        let error = error.into();
        Self::Native {
            call: call.into(),
            code: error.raw_os_error().unwrap_or(-1).into(),
            name: format!("{:?}", error.kind()),
            text: error.to_string(),
        }
    }
}
