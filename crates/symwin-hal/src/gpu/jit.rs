//! Compiling kernels with NVRTC, or with hiprtc, which has the same interface. They go all the way to cubin, because a driver refuses PTX from a
//! newer compiler than its own.

use std::ffi::{CStr, CString, c_char, c_int};
use std::panic::resume_unwind;
use std::path::PathBuf;
use std::sync::{Once, OnceLock};
use std::thread::Builder;

pub use symwin_kernels::{KernelName, Program};

use super::cache::Entry;
pub use super::cache::{folder as cache_folder, include_folder, publish};
use super::driver::Driver;
use super::jit_exit;
use super::vendor::{Architecture, Vendor};
use crate::library::{Library, Search};
use crate::settings::Setting;
use crate::{Error, Result, entry_points};

const SEARCH: Search = Search {
    name: "NVRTC",
    files: &["libnvrtc.so.13", "libnvrtc.so.12"],
    variable: Setting::NvrtcLibrary,
    wheel_folders: &["nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib"],
    system_folders: &["/usr/local/cuda/lib64"],
    install: "pip install 'symwin[cu13]'",
};

/// A driver of CUDA 12 cannot load what NVRTC 13 compiles.
const SEARCH_12: Search =
    Search { files: &["libnvrtc.so.12"], install: "pip install 'symwin[cu12]'", ..SEARCH };

const SEARCH_HIP: Search = Search {
    name: "hiprtc",
    files: &["libhiprtc.so.7", "libhiprtc.so.6", "libhiprtc.so"],
    variable: Setting::HiprtcLibrary,
    ..super::hip::SEARCH
};

const INVALID_OPTION: c_int = 5;
/// The compilers recurse deeply, and expect the stack of a main thread.
const STACK_BYTES: usize = 8 << 20;

type Unit = usize;
type Texts = *const *const c_char;
type Size = unsafe extern "C" fn(Unit, *mut usize) -> c_int;
type Fetch = unsafe extern "C" fn(Unit, *mut u8) -> c_int;

entry_points! {
    struct Api {
        fn nvrtcVersion(*mut c_int, *mut c_int) -> c_int;
        fn nvrtcGetErrorString(c_int) -> *const c_char;
        fn nvrtcCreateProgram(*mut Unit, *const c_char, *const c_char, c_int, Texts, Texts) -> c_int;
        fn nvrtcDestroyProgram(*mut Unit) -> c_int;
        fn nvrtcCompileProgram(Unit, c_int, Texts) -> c_int;
        fn nvrtcGetProgramLogSize(Unit, *mut usize) -> c_int;
        fn nvrtcGetProgramLog(Unit, *mut u8) -> c_int;
        fn nvrtcGetPTXSize(Unit, *mut usize) -> c_int;
        fn nvrtcGetPTX(Unit, *mut u8) -> c_int;
        fn nvrtcGetCUBINSize(Unit, *mut usize) -> c_int;
        fn nvrtcGetCUBIN(Unit, *mut u8) -> c_int;
    }
}

/// What to compile for on a GPU. From Hopper on, the suffix enables the generation's own
/// instructions.
pub fn target(architecture: Architecture) -> String {
    format!("{architecture}{}", if architecture.is_hopper_or_later() { "a" } else { "" })
}

/// NVRTC 12.8 knows only the first GPU of each of Blackwell's families. Plain code for that one also
/// runs on the others.
fn known_target(target: &str, version: (i32, i32)) -> &str {
    match target.trim_end_matches('a') {
        "sm_103" if version == (12, 8) => "sm_100",
        "sm_121" if version == (12, 8) => "sm_120",
        _ => target,
    }
}

/// The results of one compilation.
pub struct Compiled {
    /// What the driver loads.
    pub cubin: Vec<u8>,
    /// The assembly that it was made from. hiprtc gives none.
    pub ptx: String,
    /// The compiler's warnings.
    pub log: String,
}

/// NVRTC or hiprtc, loaded.
pub struct Compiler {
    api: Api,
    vendor: Vendor,
    /// The file that was loaded.
    pub path: Option<PathBuf>,
    /// (major, minor)
    pub version: (i32, i32),
}

impl Compiler {
    /// The compiler for this process's GPUs.
    pub fn get() -> Result<&'static Self> {
        Self::of(Driver::get().map_or(Vendor::Cuda, |driver| driver.vendor))
    }

    /// A vendor's compiler, which is loaded on first use.
    pub fn of(vendor: Vendor) -> Result<&'static Self> {
        static COMPILERS: [OnceLock<Result<Compiler>>; 2] = [const { OnceLock::new() }; 2];
        let _guard = jit_exit::guard()?;
        let load = || match vendor {
            Vendor::Cuda => Self::load_nvrtc(),
            Vendor::Hip => Self::load_hiprtc(),
        };
        COMPILERS[vendor as usize].get_or_init(load).as_ref().map_err(Clone::clone)
    }

    fn load_nvrtc() -> Result<Self> {
        let driver = Driver::of(Vendor::Cuda).and_then(Driver::version).ok();
        let old_driver = driver.is_some_and(|(major, _)| major < 13);
        let library: Library = if old_driver { SEARCH_12 } else { SEARCH }.load()?;
        let (api, path) = (Api::load(&library)?, library.path_of("nvrtcVersion"));
        let mut version = (0, 0);
        // SAFETY: the outputs are locals.
        unsafe { (api.nvrtcVersion)(&raw mut version.0, &raw mut version.1) };
        // NVRTC opens its built-ins by name alone, which does not find them inside a wheel.
        if let Some(path) = &path {
            let builtins = format!("libnvrtc-builtins.so.{}.{}", version.0, version.1);
            crate::library::preload(&path.with_file_name(builtins));
        }
        if let Some((driver, _)) = driver.filter(|&(major, _)| major < version.0) {
            return Err(Error::Unsupported(format!(
                "NVRTC {}.{} ({}) compiles for CUDA {0}, and the driver supports only CUDA {driver}; \
                 update the driver, or pip install 'symwin[cu{driver}]'",
                version.0,
                version.1,
                path.unwrap_or_default().display()
            )));
        }
        Ok(Self { api, vendor: Vendor::Cuda, path, version })
    }

    fn load_hiprtc() -> Result<Self> {
        let library = SEARCH_HIP.load()?;
        let rename = |name: &str| {
            name.replace("nvrtc", "hiprtc").replace("CUBIN", "Code").replace("PTX", "Bitcode")
        };
        // SAFETY: hiprtc's functions have the types of NVRTC's.
        let api = unsafe { Api::resolve(|name| library.function(&rename(name))) }?;
        let mut version = (0, 0);
        // SAFETY: the outputs are locals.
        unsafe { (api.nvrtcVersion)(&raw mut version.0, &raw mut version.1) };
        Ok(Self { api, vendor: Vendor::Hip, path: library.path_of("hiprtcVersion"), version })
    }

    /// `NVRTC` or `hiprtc`.
    pub fn name(&self) -> &'static str {
        match self.vendor {
            Vendor::Cuda => SEARCH.name,
            Vendor::Hip => SEARCH_HIP.name,
        }
    }

    /// Differs between releases. hiprtc's own version stays the same, so its file stands for it.
    fn release(&self) -> String {
        match self.vendor {
            Vendor::Cuda => format!("{:?}", self.version),
            Vendor::Hip => {
                let file = self.path.as_ref().and_then(|path| path.canonicalize().ok());
                let bytes = file.as_ref().and_then(|file| Some(file.metadata().ok()?.len()));
                format!("{:?} {bytes:?}", file.as_ref().map(|file| file.file_name()))
            }
        }
    }

    /// A cubin for each kernel of `program`, in their order. One compilation keeps to one core, so
    /// each kernel gets a thread.
    pub fn cubins(&self, program: Program, architecture: &str) -> Result<Vec<Vec<u8>>> {
        let _guard = jit_exit::guard()?;
        std::thread::scope(|scope| {
            let start = |&kernel| {
                let builder = Builder::new().name("symwin-compiler".into()).stack_size(STACK_BYTES);
                let compile = move || self.cached(program, kernel, architecture);
                let thread = builder.spawn_scoped(scope, compile);
                thread.map_err(|error| Error::os("starting a thread for the compiler", error))
            };
            let threads = Vec::from_iter(program.kernels().iter().map(start));
            threads.into_iter().map(|it| it?.join().unwrap_or_else(|p| resume_unwind(p))).collect()
        })
    }

    /// The cubin of one kernel for an architecture such as `sm_90`, from the disk cache if it is there.
    pub fn cubin(
        &self,
        program: Program,
        kernel: KernelName,
        architecture: &str,
    ) -> Result<Vec<u8>> {
        let _guard = jit_exit::guard()?;
        self.cached(program, kernel, architecture)
    }

    fn cached(&self, program: Program, kernel: KernelName, architecture: &str) -> Result<Vec<u8>> {
        let (source, mut options) = (program.source(), self.options(architecture));
        options.push(format!("-DSW_ONLY_KERNEL=\"{}\"", kernel.symbol()));
        let version = self.release();
        let texts = symwin_kernels::files().map(|&(_, text)| text);
        let inputs = [&source, &version].into_iter().chain(&options).map(String::as_str);
        let entry = cache_folder().map(|folder| Entry::new(&folder, inputs.chain(texts)));
        let read = || entry.as_ref().and_then(Entry::read);
        if let Some(cubin) = read() {
            return Ok(cubin);
        }
        // The ranks of a host want it at the same moment, and one compiles it.
        let _turn = entry.as_ref().and_then(Entry::await_turn);
        if let Some(cubin) = read() {
            return Ok(cubin);
        }
        let start = std::time::Instant::now();
        let cubin = self.run(&source, &options, architecture)?.cubin;
        let took = start.elapsed();
        crate::log!(INFO, "compiled {kernel:?} of {program:?} for {architecture} in {took:.2?}");
        if let Some(Err(error)) = entry.map(|entry| entry.write(&cubin)) {
            static WARNED: Once = Once::new();
            WARNED.call_once(|| {
                crate::log!(
                    WARN,
                    "cannot write the kernel cache in {}: {error}. Every start will compile again; \
                     set SYMWIN_CACHE to a writable folder",
                    cache_folder().unwrap_or_default().display()
                );
            });
        }
        Ok(cubin)
    }

    fn options(&self, architecture: &str) -> Vec<String> {
        // A fused multiply-add would round differently from the CPU.
        if self.vendor == Vendor::Hip {
            let target = format!("--offload-arch={architecture}");
            // Clang would warn of each loop that it cannot unroll.
            let options = [&target, "-std=c++17", "-ffp-contract=off", "-O3", "-Wno-pass-failed"];
            return options.map(String::from).into();
        }
        let architecture = known_target(architecture, self.version);
        vec![format!("-arch={architecture}"), "-std=c++17".into(), "--fmad=false".into()]
    }

    /// Compiles `source`, which may include any of symwin's headers.
    pub fn compile(&self, source: &str, architecture: &str) -> Result<Compiled> {
        let _guard = jit_exit::guard()?;
        self.run(source, &self.options(architecture), architecture)
    }

    /// The thread that wants the result must hold a guard against the exit.
    fn run(&self, source: &str, options: &[String], architecture: &str) -> Result<Compiled> {
        let names = CStrings::new(symwin_kernels::files().map(|&(name, _)| name));
        let texts = CStrings::new(symwin_kernels::files().map(|&(_, text)| text));
        let options = CStrings::new(options.iter().map(String::as_str));
        let source = CStrings::new([source].into_iter());
        let (api, mut unit) = (&self.api, 0);
        // SAFETY: every list of C strings outlives the calls, each output is as large as NVRTC
        // said, and the unit is destroyed once, after its last use.
        unsafe {
            let (main, count) = (source.pointers[0], names.pointers.len() as c_int);
            let (texts, names) = (texts.pointers.as_ptr(), names.pointers.as_ptr());
            let mut code = (api.nvrtcCreateProgram)(
                &raw mut unit,
                main,
                c"symwin.cu".as_ptr(),
                count,
                texts,
                names,
            );
            if code == 0 {
                code = (api.nvrtcCompileProgram)(
                    unit,
                    options.pointers.len() as c_int,
                    options.pointers.as_ptr(),
                );
            }
            let output = |size: Size, fetch: Fetch| {
                let mut bytes = 0;
                size(unit, &raw mut bytes);
                let mut output = vec![0; bytes];
                if bytes > 0 {
                    fetch(unit, output.as_mut_ptr());
                }
                output
            };
            let text =
                |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).trim_end_matches('\0').to_owned();
            let compiled = Compiled {
                cubin: output(api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN),
                ptx: match self.vendor {
                    Vendor::Cuda => text(output(api.nvrtcGetPTXSize, api.nvrtcGetPTX)),
                    Vendor::Hip => String::new(),
                },
                log: text(output(api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog)),
            };
            (api.nvrtcDestroyProgram)(&raw mut unit);
            if code == 0 {
                return Ok(compiled);
            }
            if code == INVALID_OPTION && compiled.log.contains("--gpu-architecture") {
                let (major, minor) = self.version;
                return Err(Error::Unsupported(format!(
                    "NVRTC {major}.{minor} cannot compile for {architecture}; install a newer one, as \
                     with pip install --upgrade nvidia-cuda-nvrtc{}, or name one in {}",
                    if major == 12 { "-cu12" } else { "" },
                    Setting::NvrtcLibrary
                )));
            }
            Err(Error::Native {
                call: format!(
                    "compiling for {architecture} with {} {}.{}",
                    self.name(),
                    self.version.0,
                    self.version.1
                ),
                code: code.into(),
                name: CStr::from_ptr((api.nvrtcGetErrorString)(code)).to_string_lossy().into(),
                text: compiled.log,
            })
        }
    }
}

struct CStrings {
    pointers: Vec<*const c_char>,
    _owners: Vec<CString>,
}

impl CStrings {
    fn new<'a>(texts: impl Iterator<Item = &'a str>) -> Self {
        let owners: Vec<_> = texts.map(|text| CString::new(text).unwrap_or_default()).collect();
        Self { pointers: owners.iter().map(|text| text.as_ptr()).collect(), _owners: owners }
    }
}

#[cfg(test)]
mod tests {
    use crate::header::{Function, check, include_from_wheel};

    #[test]
    fn an_older_compiler_gets_the_first_of_the_family() {
        let targets = ["sm_100a", "sm_103a", "sm_121a"];
        let known = |version| targets.map(|target| super::known_target(target, version));
        assert_eq!((known((12, 8)), known((12, 9))), (["sm_100a", "sm_100", "sm_120"], targets));
    }

    #[test]
    fn signatures_match_the_header() {
        let include = include_from_wheel("nvidia/cu13/include").expect("scripts/test installs it");
        check("nvrtc.h", &[include], super::Api::FUNCTIONS.iter().map(Function::claim))
            .unwrap_or_else(|complaints| panic!("{complaints}"));
    }
}
