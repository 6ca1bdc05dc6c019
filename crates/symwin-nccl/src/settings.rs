//! What a config and NCCL's variables mean to symwin. As in NCCL, a variable beats a config.

use std::ffi::c_int;
use std::sync::Once;

use symwin::{Comm, Config, Result, UniqueId};
use symwin_hal::settings::{self, Setting};

use crate::abi::{self, ConfigPointer};

/// NCCL waits for as long as its program lets it. This is a year.
const TIMEOUT_SECONDS: &str = "31536000";

/// Sets up the process, before the first call.
#[inline]
pub fn initialize() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        // SAFETY: NCCL's ABI gives out none of symwin's memory, and its device API is refused.
        unsafe { Comm::assume_private_memory() };
        let debug = settings::text("NCCL_DEBUG").map(|level| level.to_uppercase());
        let level = match debug.as_deref() {
            Some("INFO") => Some("info"),
            Some("TRACE") => Some("debug"),
            _ => None,
        };
        let patterns = settings::text("NCCL_SOCKET_IFNAME");
        let interface = patterns.as_deref().and_then(UniqueId::interface_matching);
        settings::set_defaults([
            (Setting::Timeout, Some(TIMEOUT_SECONDS)),
            // In NCCL's programs, an all-to-all is a group of messages with every peer.
            (Setting::EagerConnect, Some("1")),
            (Setting::Log, level),
            (Setting::Interface, interface.as_deref()),
        ]);
        if let Some(patterns) = patterns.filter(|_| interface.is_none()) {
            symwin_hal::log!(
                WARN,
                "NCCL_SOCKET_IFNAME is {patterns:?}, which matches no interface that has an address"
            );
        }
        if matches!(debug.as_deref(), Some("VERSION" | "WARN" | "INFO" | "TRACE")) {
            let [major, minor, patch] = [10_000, 100, 1].map(|unit| abi::VERSION / unit % 100);
            let own = env!("CARGO_PKG_VERSION");
            symwin_hal::log::print(format_args!(
                "version {own}, as NCCL version {major}.{minor}.{patch}"
            ));
        }
    });
}

/// Those of one communicator.
#[derive(Clone)]
pub struct Settings {
    /// Whether a call that waits for peers holds its thread.
    pub blocks: bool,
    pub config: Config,
}

impl Settings {
    pub fn read(pointer: &ConfigPointer) -> Result<Self> {
        let (given, mut config) = (pointer.read()?, Config::new());
        let blocks = match number("NCCL_COMM_BLOCKING")
            .filter(|n| (0..=1).contains(n))
            .or(given.blocking)
        {
            None | Some(1) => true,
            Some(0) => false,
            Some(other) => return Err(invalid!("the config's blocking is {other}, not 0 or 1")),
        };
        let positive = |name| number(name).filter(|&n| n > 0);
        let most = positive("NCCL_MAX_CTAS").or(given.max_blocks);
        if let Some(most) = most.into_iter().chain(positive("NCCL_MAX_NCHANNELS")).min()
            && Setting::MaxSms.value().is_none()
        {
            config = config.max_sms(abi::natural("maxCTAs", most)?);
        }
        let level = settings::text("NCCL_P2P_LEVEL").unwrap_or_default();
        if number("NCCL_P2P_DISABLE") == Some(1)
            || level == "0"
            || level.eq_ignore_ascii_case("LOC")
        {
            config = config.without_peer_access();
        }
        Ok(Self { blocks, config: given.name.into_iter().fold(config, Config::name) })
    }

    /// Those of a communicator that is made from one with these. With no config it has the same.
    pub fn of_child(&self, pointer: &ConfigPointer) -> Result<Self> {
        if pointer.is_null() { Ok(self.clone()) } else { Self::read(pointer) }
    }
}

/// NCCL ignores a value that is no number, too.
fn number(name: &str) -> Option<c_int> {
    let text = settings::text(name)?;
    let warn = |_: &_| symwin_hal::log!(WARN, "{name} is {text:?}, which is not a number");
    text.trim().parse().inspect_err(warn).ok()
}
