//! Compiling kernels with NVRTC. They go all the way to cubin, because a driver refuses PTX from a
//! newer compiler than its own.

use std::ffi::{CStr, CString, c_char, c_int};
use std::path::PathBuf;
use std::sync::{Once, OnceLock};

pub use symwin_kernels::Program;

use super::cache::Entry;
pub use super::cache::{folder as cache_folder, include_folder};
use super::driver::Driver;
use crate::library::{Library, Search};
use crate::{Error, Result, entry_points};

const SEARCH: Search = Search {
    name: "NVRTC",
    files: &["libnvrtc.so.13", "libnvrtc.so.12"],
    variable: "SYMWIN_NVRTC_LIBRARY",
    wheel_folders: &["nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib"],
    system_folders: &["/usr/local/cuda/lib64"],
    install: "pip install 'symwin[cu13]'",
};

/// A driver of CUDA 12 cannot load what NVRTC 13 compiles.
const SEARCH_12: Search =
    Search { files: &["libnvrtc.so.12"], install: "pip install 'symwin[cu12]'", ..SEARCH };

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

/// What to compile for, given a compute capability. From Hopper on, the suffix enables the
/// generation's own instructions.
pub fn target(architecture: u32) -> String {
    format!("sm_{architecture}{}", if architecture >= 90 { "a" } else { "" })
}

/// The results of one compilation.
pub struct Compiled {
    /// What the driver loads.
    pub cubin: Vec<u8>,
    /// The assembly that it was made from.
    pub ptx: String,
    /// The compiler's warnings.
    pub log: String,
}

/// NVRTC, loaded.
pub struct Compiler {
    api: Api,
    /// The file that was loaded.
    pub path: Option<PathBuf>,
    /// (major, minor)
    pub version: (i32, i32),
}

impl Compiler {
    /// Loads NVRTC on first use.
    pub fn get() -> Result<&'static Self> {
        static COMPILER: OnceLock<Result<Compiler>> = OnceLock::new();
        COMPILER.get_or_init(Self::load).as_ref().map_err(Clone::clone)
    }

    fn load() -> Result<Self> {
        let driver = Driver::get().and_then(Driver::version).ok();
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
        Ok(Self { api, path, version })
    }

    /// The cubin of `program` for an architecture such as `sm_90`, from the disk cache if it is there.
    pub fn cubin(&self, program: Program, architecture: &str) -> Result<Vec<u8>> {
        let (source, options) = (program.source(), self.options(architecture));
        let version = format!("{:?}", self.version);
        let texts = symwin_kernels::files().map(|&(_, text)| text);
        let inputs = [&source, &version].into_iter().chain(&options).map(String::as_str);
        let entry = cache_folder().map(|folder| Entry::new(&folder, inputs.chain(texts)));
        if let Some(cubin) = entry.as_ref().and_then(Entry::read) {
            return Ok(cubin);
        }
        let start = std::time::Instant::now();
        let cubin = self.compile(&source, architecture)?.cubin;
        crate::log!(INFO, "compiled {program:?} for {architecture} in {:.2?}", start.elapsed());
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
        let mut options =
            vec![format!("-arch={architecture}"), "-std=c++17".into(), "--fmad=false".into()];
        if self.version >= (12, 1) {
            options.push("--split-compile=0".into());
        }
        options
    }

    /// Compiles `source`, which may include any of symwin's headers.
    pub fn compile(&self, source: &str, architecture: &str) -> Result<Compiled> {
        let names = CStrings::new(symwin_kernels::files().map(|&(name, _)| name));
        let texts = CStrings::new(symwin_kernels::files().map(|&(_, text)| text));
        let options = CStrings::new(self.options(architecture).iter().map(String::as_str));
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
                ptx: text(output(api.nvrtcGetPTXSize, api.nvrtcGetPTX)),
                log: text(output(api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog)),
            };
            (api.nvrtcDestroyProgram)(&raw mut unit);
            if code == 0 {
                return Ok(compiled);
            }
            Err(Error::Native {
                call: format!(
                    "compiling for {architecture} with NVRTC {}.{}",
                    self.version.0, self.version.1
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
