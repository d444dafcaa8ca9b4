//! Compiles kernels with NVRTC, and keeps the cubins on disk. It needs no GPU.

use std::ffi::{CStr, CString, c_char, c_int};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::{fs, io, ptr};

use cudarc::nvrtc::sys::{nvrtcProgram, nvrtcResult};
use twox_hash::XxHash3_128;

use super::kernel::Spec;
use crate::device::cuda::libraries::{Loaded, NVRTC, bind};
use crate::{Error, Result};

type Texts = *const *const c_char;

bind! {
    NVRTC.chosen();
    nvrtcCreateProgram(
        out: *mut nvrtcProgram, text: *const c_char, name: *const c_char,
        count: c_int, headers: Texts, names: Texts
    ) -> nvrtcResult;
    nvrtcCompileProgram(program: nvrtcProgram, count: c_int, options: Texts) -> nvrtcResult;
    nvrtcGetProgramLogSize(program: nvrtcProgram, out: *mut usize) -> nvrtcResult;
    nvrtcGetProgramLog(program: nvrtcProgram, out: *mut c_char) -> nvrtcResult;
    nvrtcGetCUBINSize(program: nvrtcProgram, out: *mut usize) -> nvrtcResult;
    nvrtcGetCUBIN(program: nvrtcProgram, out: *mut c_char) -> nvrtcResult;
    nvrtcDestroyProgram(program: *mut nvrtcProgram) -> nvrtcResult;
}

/// Proof that NVRTC is loaded.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Nvrtc {
    pub version: (u32, u32),
    /// The compute capabilities that it compiles for, as 90 for 9.0.
    pub capabilities: Vec<u32>,
}

pub struct Compiled {
    pub cubin: Vec<u8>,
    /// Warnings, and the assembler's account of registers and memory.
    pub log: String,
}

impl Nvrtc {
    pub fn find(suits: impl Fn(&Self) -> bool) -> Option<Self> {
        Self::of(NVRTC.choose(|copy| Self::of(copy).is_some_and(|own| suits(&own)))?)
    }

    fn of(copy: &Loaded) -> Option<Self> {
        type Version = unsafe extern "C" fn(*mut u32, *mut u32) -> nvrtcResult;
        type Query = unsafe extern "C" fn(*mut u32) -> nvrtcResult;
        let (mut version, mut count, mut capabilities) = ((0, 0), 0, Vec::new());
        // SAFETY: these are the signatures but for signs, and the list is as long as it asks for.
        unsafe {
            copy.function::<Version>("nvrtcVersion")?(&mut version.0, &mut version.1);
            // Older versions lack them, and are refused for their age.
            if let Some(count_them) = copy.function::<Query>("nvrtcGetNumSupportedArchs")
                && count_them(&mut count) == nvrtcResult::NVRTC_SUCCESS
            {
                capabilities.resize(count as usize, 0);
                copy.function::<Query>("nvrtcGetSupportedArchs")?(capabilities.as_mut_ptr());
            }
        }
        Some(Self { version, capabilities })
    }

    /// The cubin from the user's cache folder, compiled first if it is absent or damaged.
    pub fn cubin(&self, spec: &Spec, architecture: &str) -> Result<Vec<u8>> {
        let identity = format!("{:?} {architecture} {}", self.version, spec.text());
        let name =
            format!("{}-{:032x}.cubin", spec.entry, XxHash3_128::oneshot(identity.as_bytes()));
        let path = cache_folder().map(|folder| folder.join(name));
        if let Some(cubin) = path.as_deref().and_then(read_checked) {
            return Ok(cubin);
        }
        let Compiled { cubin, log } = self.compile(spec, architecture)?;
        tracing::debug!("compiled {} for {architecture}: {log}", spec.entry);
        if let Some(Err(error)) = path.map(|path| write_checked(&path, &cubin)) {
            tracing::warn!(
                "the kernel {} cannot be cached, so each start compiles it: {error}",
                spec.entry
            );
        }
        Ok(cubin)
    }

    pub fn compile(&self, spec: &Spec, architecture: &str) -> Result<Compiled> {
        let c_string = |text: &str| CString::new(text).expect("kernels hold no NUL");
        let (text, name) = (c_string(&spec.text()), c_string(spec.entry));
        let target = c_string(&format!("--gpu-architecture={architecture}"));
        let options =
            [&target, c"--std=c++17", c"-default-device", c"--ptxas-options=-v"].map(CStr::as_ptr);
        let mut program = ptr::null_mut();
        // SAFETY: the library is loaded, the strings outlive the calls, and the program is
        // destroyed once, after its last use.
        let (status, log, cubin) = unsafe {
            let no_headers = ptr::null();
            nvrtcCreateProgram(
                &mut program,
                text.as_ptr(),
                name.as_ptr(),
                0,
                no_headers,
                no_headers,
            );
            let status = nvrtcCompileProgram(program, options.len() as i32, options.as_ptr());
            let log = fetch(program, nvrtcGetProgramLogSize, nvrtcGetProgramLog);
            let cubin = fetch(program, nvrtcGetCUBINSize, nvrtcGetCUBIN);
            nvrtcDestroyProgram(&mut program);
            (status, log, cubin)
        };
        let log =
            CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy().into_owned();
        match status {
            nvrtcResult::NVRTC_SUCCESS => Ok(Compiled { cubin, log }),
            _ => Err(Error::device(format!(
                "NVRTC cannot compile the kernel {} for {architecture} ({status:?}): {log}",
                spec.entry
            ))),
        }
    }
}

/// One of a program's results, or nothing if it has none.
///
/// # Safety
/// `size` and `get` are NVRTC's pair of functions for that result.
unsafe fn fetch(
    program: nvrtcProgram,
    size: unsafe fn(nvrtcProgram, *mut usize) -> nvrtcResult,
    get: unsafe fn(nvrtcProgram, *mut c_char) -> nvrtcResult,
) -> Vec<u8> {
    let mut length = 0;
    // SAFETY: `get` writes as many bytes as `size` reports.
    unsafe {
        size(program, &mut length);
        let mut bytes = vec![0u8; length];
        if length > 0 {
            get(program, bytes.as_mut_ptr().cast());
        }
        bytes
    }
}

fn cache_folder() -> Option<PathBuf> {
    Some(crate::device::host::cache_folder()?.join("kernels"))
}

/// The driver takes a cubin without its length, so a cut file must never reach it.
fn read_checked(path: &Path) -> Option<Vec<u8>> {
    let mut cubin = fs::read(path).ok()?;
    let checksum = cubin.split_off(cubin.len().checked_sub(size_of::<u128>())?);
    (XxHash3_128::oneshot(&cubin).to_le_bytes() == *checksum).then_some(cubin)
}

fn write_checked(path: &Path, cubin: &[u8]) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&[cubin, &XxHash3_128::oneshot(cubin).to_le_bytes()].concat())?;
    file.persist(path).map(drop).map_err(|failure| failure.error)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cached_cubin_comes_back_whole_or_not_at_all() {
        let folder = tempfile::tempdir().unwrap();
        let (path, cubin) = (folder.path().join("new/kernel.cubin"), vec![7; 100]);
        assert_eq!(read_checked(&path), None);
        write_checked(&path, &cubin).unwrap();
        assert_eq!(read_checked(&path), Some(cubin));
        for length in [115, 16, 0] {
            fs::File::options().write(true).open(&path).unwrap().set_len(length).unwrap();
            assert_eq!(read_checked(&path), None);
        }
    }
}
