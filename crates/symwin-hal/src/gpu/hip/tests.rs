//! The table against HIP's own headers.

use std::fmt::Write;
use std::mem::offset_of;
use std::path::PathBuf;
use std::process::Command;

use super::*;
use crate::gpu::driver::{Access, IpcHandle, Location};

/// What the code above the table passes as CUDA's number, and so must be HIP's too.
const SHARED_WITH_CUDA: &[(&str, i64)] = &[
    ("hipErrorOutOfMemory", 2),
    ("hipErrorNoDevice", 100),
    ("hipErrorPeerAccessUnsupported", 217),
    ("hipErrorNotFound", 500),
    ("hipErrorNotReady", 600),
    ("hipErrorPeerAccessAlreadyEnabled", 704),
    ("hipErrorPeerAccessNotEnabled", 705),
    ("hipDevP2PAttrPerformanceRank + 1", 1),
    ("hipDevP2PAttrAccessSupported + 1", 2),
    ("hipDevP2PAttrNativeAtomicSupported + 1", 3),
    ("hipDevP2PAttrHipArrayAccessSupported + 1", 4),
    ("HIP_POINTER_ATTRIBUTE_BUFFER_ID", 7),
    ("HIP_POINTER_ATTRIBUTE_IS_MANAGED", 8),
    ("HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL", 9),
    ("HIP_POINTER_ATTRIBUTE_IS_LEGACY_HIP_IPC_CAPABLE", 10),
    ("HIP_POINTER_ATTRIBUTE_MEMPOOL_HANDLE", 17),
    ("HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK", 0),
    ("HIP_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES", 1),
    ("hipMemLocationTypeDevice", 1),
    ("hipMemHandleTypePosixFileDescriptor", 1),
    ("hipMemAllocationGranularityMinimum", 0),
    ("hipMemAccessFlagsProtReadWrite", 3),
    ("hipHostRegisterMapped", 2),
    ("hipIpcMemLazyEnablePeerAccess", 1),
    ("hipStreamNonBlocking", 1),
    ("hipStreamCaptureStatusNone", 0),
    ("hipStreamCaptureModeThreadLocal", 1),
    ("hipStreamCaptureModeRelaxed", 2),
    ("hipEventDisableTiming", 2),
    ("hipEventInterprocess", 4),
];

const LAYOUTS: &[(&str, usize)] = &[
    ("sizeof(hipUUID)", 16),
    ("sizeof(hipIpcMemHandle_t)", size_of::<IpcHandle>()),
    ("sizeof(hipIpcEventHandle_t)", size_of::<IpcHandle>()),
    ("alignof(hipDeviceProp_tR0600)", align_of::<DeviceProperties>()),
    ("sizeof(hipMemLocation)", size_of::<Location>()),
    ("offsetof(hipMemLocation, id)", offset_of!(Location, id)),
    ("sizeof(hipMemAccessDesc)", size_of::<Access>()),
    ("offsetof(hipMemAccessDesc, flags)", offset_of!(Access, flags)),
    ("sizeof(hipMemAllocationProp)", size_of::<AllocationProperties>()),
    (
        "offsetof(hipMemAllocationProp, requestedHandleType)",
        offset_of!(AllocationProperties, handle_types),
    ),
    ("offsetof(hipMemAllocationProp, location)", offset_of!(AllocationProperties, location)),
];

/// `takes<sizes...>(f)` holds if `f` gives a `hipError_t` for arguments of those sizes. It is
/// deduced from the C function alone, so the header's overloads for C++ do not disturb it.
const PRELUDE: &str = "
#include <hip/hip_runtime_api.h>
#include <cstddef>
#include <type_traits>
#include <utility>
template <size_t... Sizes, class... Arguments>
constexpr bool takes(hipError_t (*)(Arguments...)) {
  return std::is_same_v<std::index_sequence<Sizes...>, std::index_sequence<sizeof(Arguments)...>>;
}
";

/// Those of an installed ROCm, or the copy in Triton's wheel.
fn headers() -> Option<PathBuf> {
    let triton = crate::library::package_folders();
    let triton = triton.iter().map(|folder| folder.join("triton/backends/amd/include"));
    triton.chain(["/opt/rocm/include".into()]).find(|it| it.join("hip/hip_runtime_api.h").exists())
}

fn complaints(claims: impl Iterator<Item = String>) -> String {
    // The templates of the header's C++ section would make some names ambiguous.
    let mut source = format!("#define __HIP_DISABLE_CPP_FUNCTIONS__\n{PRELUDE}");
    claims.for_each(|claim| writeln!(source, "static_assert({claim}, \"{claim}\");").unwrap());
    let file = tempfile::Builder::new().suffix(".cpp").tempfile().unwrap();
    std::fs::write(&file, source).unwrap();
    let mut compiler = Command::new("c++");
    compiler.args(["-std=c++17", "-fsyntax-only", "-w", "-D__HIP_PLATFORM_AMD__", "-I"]);
    compiler.arg(headers().expect("HIP's headers, which scripts/test installs with Triton"));
    String::from_utf8(compiler.arg(file.path()).output().unwrap().stderr).unwrap()
}

#[test]
fn signatures_layouts_and_constants_match_the_headers() {
    let direct = Api::SIGNATURES.iter().filter(|(name, _)| adapter(name).is_none());
    let direct = direct.map(|&(name, sizes)| (name_of(name), sizes));
    let adapted = Runtime::SIGNATURES.iter().map(|&(name, sizes)| (name.into(), sizes));
    let signatures = direct.chain(adapted).map(|(name, sizes)| {
        let sizes: Vec<_> = sizes.iter().map(usize::to_string).collect();
        format!("takes<{}>({name})", sizes.join(", "))
    });
    let layouts = LAYOUTS.iter().map(|&(name, value)| (name, value as i64));
    let values = CONSTANTS.iter().chain(SHARED_WITH_CUDA).copied().chain(layouts);
    let complaints =
        complaints(signatures.chain(values.map(|(c, value)| format!("{c} == {value}"))));
    assert!(complaints.is_empty(), "{complaints}");
}

#[test]
fn the_check_finds_the_argument_that_hip_adds_to_a_copy() {
    let complaints = complaints(["takes<8, 8, 8, 8>(hipMemcpyAsync)".into()].into_iter());
    assert!(complaints.contains("static assertion failed"), "{complaints}");
}
