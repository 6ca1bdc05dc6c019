//! The `symwin` command.

use std::process::ExitCode;

fn main() -> ExitCode {
    let mut arguments = std::env::args_os();
    let name = arguments.next().unwrap_or_default();
    let program = std::env::current_exe().map_or(name, Into::into);
    symwin_cli::main(&[program], &arguments.collect::<Vec<_>>()).into()
}
