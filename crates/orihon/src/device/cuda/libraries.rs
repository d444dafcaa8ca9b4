//! Finds NVIDIA's shared libraries at run time.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::path::PathBuf;
use std::sync::OnceLock;
use std::{env, fs};

pub static DRIVER: Library = Library::new(&["cuda", "nvcuda"]);
pub static NVRTC: Library = Library::new(&["nvrtc"]);
pub static CUBLAS_LT: Library = Library::new(&["cublasLt"]);

pub struct Library {
    names: &'static [&'static str],
    loaded: OnceLock<Option<Vec<libloading::Library>>>,
}

impl Library {
    const fn new(names: &'static [&'static str]) -> Self {
        Self { names, loaded: OnceLock::new() }
    }

    /// Whether the bindings will find it. They ask the system's loader by name only, so a copy in a
    /// toolkit's folder is loaded here first, after which that name leads to it.
    pub fn load(&self) -> bool {
        let files = Vec::from_iter(self.names.iter().flat_map(|name| file_names(name)));
        let by_name =
            || files.iter().find_map(|file| open(file.into())).map(|library| vec![library]);
        let from_folder = |folder: PathBuf| {
            let _kept_meanwhile = files.iter().find_map(|file| open(folder.join(file)))?;
            // NVRTC asks for its companion by name too.
            let companions = self.names.iter().map(|name| format!("{DLL_PREFIX}{name}-builtins"));
            let beside = fs::read_dir(&folder).ok()?.flatten().filter(|file| {
                companions
                    .clone()
                    .any(|start| file.file_name().to_string_lossy().starts_with(&start))
            });
            Some(
                by_name()?.into_iter().chain(beside.filter_map(|file| open(file.path()))).collect(),
            )
        };
        self.loaded
            .get_or_init(|| by_name().or_else(|| toolkit_folders().find_map(from_folder)))
            .is_some()
    }
}

/// Some of those that the bindings try. Their own list is absent when Candle has them linked.
fn file_names(name: &str) -> Vec<String> {
    let major = cudarc::driver::sys::CUDA_VERSION / 1000;
    let versions = [major, 12, 11].into_iter();
    let mut names = vec![format!("{DLL_PREFIX}{name}{DLL_SUFFIX}")];
    if cfg!(windows) {
        names.extend(versions.map(|version| format!("{name}64_{version}.dll")));
        names.push(format!("{name}64_{major}0_0.dll"));
    } else {
        names.extend(versions.chain([1]).map(|version| format!("lib{name}.so.{version}")));
    }
    names
}

fn open(path: PathBuf) -> Option<libloading::Library> {
    // SAFETY: these are NVIDIA's libraries, whose initialisers are sound to run.
    unsafe { libloading::Library::new(path) }.ok()
}

fn toolkit_folders() -> impl Iterator<Item = PathBuf> {
    let named = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(env::var_os).map(PathBuf::from);
    let roots = named.chain(["/usr/local/cuda", "/opt/cuda"].map(PathBuf::from));
    roots
        .filter(|root| root.is_absolute())
        .flat_map(|root| ["lib64", "lib", "bin"].map(|folder| root.join(folder)))
}

#[test]
#[cfg(target_os = "linux")]
fn the_bindings_try_each_name_in_the_same_order() {
    let mut theirs = cudarc::get_lib_name_candidates("nvrtc").into_iter();
    assert!(file_names("nvrtc").iter().all(|own| theirs.any(|name| name == *own)));
}
