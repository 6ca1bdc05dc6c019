//! `symwin run`

use std::ffi::OsString;
use std::net::{Ipv4Addr, SocketAddrV4};

use rustix::net;
use symwin::{Error, Result};

use crate::launch::Launch;
use crate::shipped;

#[derive(clap::Args)]
pub struct Arguments {
    /// The number of ranks
    #[arg(short = 'n', long, value_parser = crate::rank_count())]
    ranks: usize,
    /// The ranks' device: cpu, cuda, cuda:N, hip or hip:N
    #[arg(long, value_parser = crate::device_name)]
    device: Option<String>,
    /// Start a private MPS daemon, so that ranks which share a GPU run on it at the same time
    #[arg(long)]
    mps: bool,
    /// Preload libsymwin_nccl.so, so that a program written for NCCL runs on symwin
    #[arg(long)]
    nccl: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn main(arguments: &Arguments) -> Result<u8> {
    let Arguments { ranks, device, mps, nccl, command } = arguments;
    let variables = &mut torch_store();
    variables.extend(nccl.then(|| preload("libsymwin_nccl.so")).transpose()?);
    Launch { ranks: *ranks, device: device.as_deref(), mps: *mps, variables, command }.run()
}

/// Where torch.distributed's ranks meet, unless the caller has said.
fn torch_store() -> Vec<(&'static str, OsString)> {
    let port = free_port().map(|port| ("MASTER_PORT", port.to_string().into()));
    let defaults =
        port.into_iter().chain([("MASTER_ADDR", Ipv4Addr::LOCALHOST.to_string().into())]);
    defaults.filter(|(name, _)| std::env::var_os(name).is_none()).collect()
}

/// The socket never listens, so a job that does not use torch still opens no port.
fn free_port() -> Option<u16> {
    let socket = net::socket(net::AddressFamily::INET, net::SocketType::STREAM, None).ok()?;
    net::bind(&socket, &SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0)).ok()?;
    Some(SocketAddrV4::try_from(net::getsockname(&socket).ok()?).ok()?.port())
}

/// The variable that puts a shipped library before all others, those already preloaded too.
fn preload(file: &str) -> Result<(&'static str, OsString)> {
    let mut list = shipped::library(file)?.into_os_string();
    if list.as_encoded_bytes().iter().any(|byte| b" :".contains(byte)) {
        return Err(Error::Unsupported(format!(
            "LD_PRELOAD cannot name {list:?}, whose path has a space or a colon; install symwin elsewhere"
        )));
    }
    if let Some(others) = std::env::var_os("LD_PRELOAD").filter(|others| !others.is_empty()) {
        list.extend([":".into(), others]);
    }
    Ok(("LD_PRELOAD", list))
}
