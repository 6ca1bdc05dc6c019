//! What a UCX was built with.

use symwin::msg::{Library, Memory};
use symwin_hal::gpu::Vendor;

/// The optional transports, each a module in a folder beside the library.
const MODULES: [&str; 3] = ["cuda", "rocm", "ib"];

/// UCX's name for a vendor's memory.
pub fn memory(vendor: Vendor) -> Memory {
    match vendor {
        Vendor::Cuda => Memory::Cuda,
        Vendor::Hip => Memory::Rocm,
    }
}

/// Which of the optional transports it has.
pub fn modules(library: &Library) -> Vec<&'static str> {
    let has = |name: &&str| {
        let module = format!("ucx/libuct_{name}.so.0");
        library.path.as_ref().is_some_and(|path| path.with_file_name(module).exists())
    };
    MODULES.into_iter().filter(has).collect()
}

/// As in `built with cuda, without rocm, without ib`.
pub fn describe(has: &[&str]) -> String {
    let each = MODULES
        .map(|name| format!("{} {name}", if has.contains(&name) { "with" } else { "without" }));
    format!("built {}", each.join(", "))
}

/// How to get a UCX that can reach a vendor's memory, if this one cannot.
pub fn remedy(library: &Library, vendor: Vendor) -> Option<&'static str> {
    (!modules(library).contains(&&*memory(vendor).to_string())).then_some(match vendor {
        Vendor::Cuda => {
            "this UCX was built without CUDA; pip install libucx-cu13 (or libucx-cu12) has it"
        }
        Vendor::Hip => {
            "this UCX was built without ROCm. Build one with `./configure --with-rocm=/opt/rocm \
             --enable-mt`, and set SYMWIN_UCX_LIBRARY to its libucp.so.0"
        }
    })
}
