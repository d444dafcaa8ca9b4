//! Finds NVIDIA's shared libraries at run time.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::path::{Path, PathBuf};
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
    /// wheel's or a toolkit's folder is loaded here first, after which that name leads to it.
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
            .get_or_init(|| {
                let beside = env::current_exe().map(|own| wheel_folders(&own)).unwrap_or_default();
                by_name()
                    .or_else(|| beside.into_iter().chain(toolkit_folders()).find_map(from_folder))
            })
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

/// Those of NVIDIA's wheels in the Python environment that a `program` was installed into.
fn wheel_folders(program: &Path) -> Vec<PathBuf> {
    let children = |folder: PathBuf| {
        fs::read_dir(folder).into_iter().flatten().flatten().map(|own| own.path())
    };
    let Some(prefix) = program.ancestors().nth(2) else { return Vec::new() };
    let is_python = |own: &PathBuf| {
        own.file_name().is_some_and(|name| name.to_string_lossy().starts_with("python3"))
    };
    let pythons = children(prefix.join("lib")).filter(is_python).chain([prefix.join("Lib")]);
    let packages =
        pythons.flat_map(|own| ["site-packages", "dist-packages"].map(|name| own.join(name)));
    let wheels = packages.flat_map(|own| children(own.join("nvidia")));
    let folders = wheels.flat_map(|own| ["lib", "bin", "bin/x86_64"].map(|name| own.join(name)));
    folders.filter(|folder| folder.is_dir()).collect()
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

#[test]
fn wheels_are_found_in_the_environment_of_the_program() {
    let prefix = tempfile::tempdir().unwrap();
    let wheel = prefix.path().join("lib/python3.13/site-packages/nvidia/cu13/lib");
    fs::create_dir_all(&wheel).unwrap();
    assert_eq!(wheel_folders(&prefix.path().join("bin/orihon")), [wheel]);
    assert!(wheel_folders(&prefix.path().join("other/bin/orihon")).is_empty());
}
