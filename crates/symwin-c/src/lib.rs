//! `libsymwin.so`. Its interface is `symwin.h`, which documents each function; this crate has none
//! for Rust.
//!
//! # Safety
//! Every pointer that C passes is null or valid, as the header describes it. Null is refused
//! wherever something is needed, and numbers that C calls an enum are checked.

mod arguments;
mod collective;
mod comm;
mod one_sided;
mod status;

/// Defines functions that give a status. Their bodies are unsafe, for the reason above, and may use `?`.
macro_rules! export {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> std::ffi::c_int {
            // SAFETY: see the crate's documentation.
            $crate::status::guard(stringify!($name), || unsafe { $body })
        }
    )*};
}
use export;

/// Makes an `Error::InvalidArgument` from a format string.
macro_rules! invalid {
    ($($text:tt)*) => { symwin::Error::InvalidArgument(format!($($text)*)) };
}
use invalid;
