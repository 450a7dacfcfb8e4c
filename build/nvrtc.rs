//! NVRTC, opened by path. It needs neither a GPU nor a toolkit.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, ptr};

use crate::{Result, cache};

const LIBRARY: &str = "libnvrtc.so.12";
const BUILTINS: &str = "libnvrtc-builtins.so.12.9";

type Program = *mut c_void;
type Strings = *const *const c_char;
type GetSize = unsafe extern "C" fn(Program, *mut usize) -> c_int;
type GetBytes = unsafe extern "C" fn(Program, *mut u8) -> c_int;

pub struct Nvrtc {
    pub version: String,
    create: unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, Strings, Strings) -> c_int,
    compile: unsafe extern "C" fn(Program, c_int, Strings) -> c_int,
    destroy: unsafe extern "C" fn(*mut Program) -> c_int,
    log: (GetSize, GetBytes),
    cubin: (GetSize, GetBytes),
    ptx: (GetSize, GetBytes),
}

impl Nvrtc {
    /// Only 12.9 will do: its cubins load on CUDA 12 and 13 drivers, and the kernels' registers are sized for it.
    pub fn find() -> Result<Self> {
        println!("cargo::rerun-if-env-changed=FERROGEMM_NVRTC");
        let folders = match env::var_os("FERROGEMM_NVRTC").filter(|folder| !folder.is_empty()) {
            Some(folder) => vec![PathBuf::from(folder)],
            None => {
                let toolkit = env::var_os("CUDA_HOME").map_or_else(|| "/usr/local/cuda".into(), PathBuf::from);
                vec![cache::folder().join("nvrtc/nvidia/cuda_nvrtc/lib"), toolkit.join("lib64")]
            }
        };
        match folders.iter().find(|folder| folder.join(LIBRARY).exists() && folder.join(BUILTINS).exists()) {
            Some(folder) => Self::open(folder),
            None => Err(format!(
                "ferrogemm compiles its kernels with NVRTC 12.9, which is not in {folders:?}. Do one of these:\n  \
                 - run scripts/fetch-nvrtc, or build with `make`, which runs it\n  \
                 - pip install nvidia-cuda-nvrtc-cu12==12.9.86, and set FERROGEMM_NVRTC to the folder of {LIBRARY}\n  \
                 - pass --no-default-features for a library without GPU kernels"
            )
            .into()),
        }
    }

    fn open(folder: &Path) -> Result<Self> {
        // NVRTC opens its builtins by bare name, which works only if they are already loaded.
        open_library(&folder.join(BUILTINS))?;
        let library = open_library(&folder.join(LIBRARY))?;
        // SAFETY: each field's type is that function's signature in nvrtc.h.
        unsafe {
            Ok(Self {
                version: format!("12.9, {} bytes", folder.join(LIBRARY).metadata()?.len()),
                create: symbol(library, c"nvrtcCreateProgram")?,
                compile: symbol(library, c"nvrtcCompileProgram")?,
                destroy: symbol(library, c"nvrtcDestroyProgram")?,
                log: (symbol(library, c"nvrtcGetProgramLogSize")?, symbol(library, c"nvrtcGetProgramLog")?),
                cubin: (symbol(library, c"nvrtcGetCUBINSize")?, symbol(library, c"nvrtcGetCUBIN")?),
                ptx: (symbol(library, c"nvrtcGetPTXSize")?, symbol(library, c"nvrtcGetPTX")?),
            })
        }
    }

    /// Returns the cubin and the PTX, which ends in a zero, and the compiler's log.
    pub fn compile(
        &self,
        source: &str,
        headers: &[(String, String)],
        options: &[&str],
    ) -> Result<([Vec<u8>; 2], String)> {
        let source = CString::new(source)?;
        let names = CStrings::new(headers.iter().map(|(name, _)| name.as_str()))?;
        let texts = CStrings::new(headers.iter().map(|(_, text)| text.as_str()))?;
        let options = CStrings::new(options.iter().copied())?;
        let mut program = ptr::null_mut();
        // SAFETY: the strings outlive the program, and each buffer has the size that NVRTC reported for it.
        unsafe {
            let status = (self.create)(
                &mut program,
                source.as_ptr(),
                c"entry.cu".as_ptr(),
                names.len(),
                texts.as_ptr(),
                names.as_ptr(),
            );
            if status != 0 {
                return Err(format!("nvrtcCreateProgram failed with {status}").into());
            }
            let status = (self.compile)(program, options.len(), options.as_ptr());
            let fetch = |(get_size, get_bytes): (GetSize, GetBytes)| {
                let mut size = 0;
                get_size(program, &mut size);
                let mut bytes = vec![0; size];
                get_bytes(program, bytes.as_mut_ptr());
                bytes
            };
            let log = String::from_utf8_lossy(&fetch(self.log)).trim_end_matches('\0').to_owned();
            let result = if status == 0 { Ok(([self.cubin, self.ptx].map(fetch), log)) } else { Err(log.into()) };
            (self.destroy)(&mut program);
            result
        }
    }
}

struct CStrings {
    _owners: Vec<CString>,
    pointers: Vec<*const c_char>,
}

impl CStrings {
    fn new<'a>(texts: impl Iterator<Item = &'a str>) -> Result<Self> {
        let owners = texts.map(CString::new).collect::<std::result::Result<Vec<_>, _>>()?;
        Ok(Self { pointers: owners.iter().map(|text| text.as_ptr()).collect(), _owners: owners })
    }

    fn len(&self) -> c_int {
        self.pointers.len() as c_int
    }

    fn as_ptr(&self) -> Strings {
        self.pointers.as_ptr()
    }
}

fn open_library(path: &Path) -> Result<*mut c_void> {
    let name = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the name is a C string.
    let library = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL) };
    if library.is_null() { Err(format!("cannot load {}", path.display()).into()) } else { Ok(library) }
}

/// `F` must be the function pointer type of the symbol.
unsafe fn symbol<F>(library: *mut c_void, name: &CStr) -> Result<F> {
    // SAFETY: `library` is open, and the caller vouches for the type.
    unsafe {
        let address = libc::dlsym(library, name.as_ptr());
        if address.is_null() {
            Err(format!("NVRTC lacks {name:?}").into())
        } else {
            Ok(std::mem::transmute_copy(&address))
        }
    }
}
