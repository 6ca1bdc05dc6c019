//! The public interface over the real UCX. Tests of dying and silent processes are in Python.

mod active;
mod cancel;
mod close;
mod connect;
mod pair;
mod region;
mod stream;
mod tagged;
