//! Finds NVIDIA's shared libraries at run time.
//!
//! cudarc takes the first that the system's loader has, however old, and knows no other folder. So
//! only the driver is called through it, and the rest through [`bind`].

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, fs};

/// cudarc tries these names too.
static DRIVER_FILES: [&str; 2] =
    if cfg!(windows) { ["cuda.dll", "nvcuda.dll"] } else { ["libcuda.so", "libcuda.so.1"] };
pub static NVRTC: Library = Library::new("nvrtc");
pub static CUBLAS_LT: Library = Library::new("cublasLt");

/// One that may be installed several times.
pub struct Library {
    name: &'static str,
    chosen: OnceLock<Option<Loaded>>,
}

pub struct Loaded {
    /// Only a name, if the system's loader found it.
    pub path: PathBuf,
    library: libloading::Library,
    _companions: Vec<libloading::Library>,
}

/// Defines functions that call their namesakes in `$loaded`, an `Option<&Loaded>`. They panic unless
/// the probe has approved that library.
macro_rules! bind {
    ($loaded:expr; $($name:ident($($argument:ident: $kind:ty),*) -> $result:ty;)*) => {$(
        #[allow(non_snake_case, clippy::too_many_arguments)]
        unsafe fn $name($($argument: $kind),*) -> $result {
            type Function = unsafe extern "C" fn($($kind),*) -> $result;
            static FOUND: std::sync::OnceLock<Function> = std::sync::OnceLock::new();
            // SAFETY: the signature is that of NVIDIA's header, and the rest is the caller's promise.
            unsafe {
                let find = || $loaded?.function::<Function>(stringify!($name));
                FOUND.get_or_init(|| find().expect("the probe approved it"))($($argument),*)
            }
        }
    )*};
}
pub(crate) use bind;

pub fn driver() -> Option<&'static Loaded> {
    static FOUND: OnceLock<Option<Loaded>> = OnceLock::new();
    FOUND.get_or_init(|| DRIVER_FILES.iter().find_map(|file| Loaded::open(file.into()))).as_ref()
}

impl Library {
    const fn new(name: &'static str) -> Self {
        Self { name, chosen: OnceLock::new() }
    }

    /// The first copy that `suits`, or else the first of all. The first call decides for good.
    pub fn choose(&self, suits: impl Fn(&Loaded) -> bool) -> Option<&Loaded> {
        let choose = || {
            let wheels = env::current_exe().into_iter().flat_map(|own| wheel_folders(&own));
            let folders = [PathBuf::new()].into_iter().chain(wheels).chain(toolkit_folders());
            let paths = folders.flat_map(|own| file_names(self.name).map(|file| own.join(file)));
            let mut copies = paths.filter_map(Loaded::open);
            let first = copies.next()?;
            Some(if suits(&first) { first } else { copies.find(&suits).unwrap_or(first) })
        };
        self.chosen.get_or_init(choose).as_ref()
    }

    pub fn chosen(&self) -> Option<&Loaded> {
        self.chosen.get()?.as_ref()
    }
}

impl Loaded {
    fn open(path: PathBuf) -> Option<Self> {
        // SAFETY: these are NVIDIA's libraries, whose initialisers are sound to run.
        let open = |path: &Path| unsafe { libloading::Library::new(path) }.ok();
        let library = open(&path)?;
        // NVRTC asks the loader for its companion by name, which finds it once it is loaded.
        let is_nvrtc = path.file_name()?.to_string_lossy().contains("nvrtc");
        let beside = fs::read_dir(path.parent()?).into_iter().flatten().flatten();
        let companions = beside.filter(|file| {
            is_nvrtc && file.file_name().to_string_lossy().contains("nvrtc-builtins")
        });
        let _companions = companions.filter_map(|file| open(&file.path())).collect();
        Some(Self { path, library, _companions })
    }

    /// # Safety
    /// `F` is the type of a pointer to that function, and is not used once this is dropped.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Option<F> {
        // SAFETY: the caller's promise.
        unsafe { self.library.get::<F>(name) }.ok().map(|symbol| *symbol)
    }
}

fn file_names(name: &str) -> [String; 3] {
    let versioned = |major: u32| match name {
        _ if !cfg!(windows) => format!("lib{name}.so.{major}"),
        "nvrtc" => format!("{name}64_{major}0_0.dll"),
        _ => format!("{name}64_{major}.dll"),
    };
    [format!("{DLL_PREFIX}{name}{DLL_SUFFIX}"), versioned(13), versioned(12)]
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
fn the_bindings_try_the_drivers_names_in_the_same_order() {
    let mut theirs = cudarc::get_lib_name_candidates("cuda").into_iter();
    assert!(DRIVER_FILES.iter().all(|own| theirs.any(|name| name == *own)));
}

#[test]
fn wheels_are_found_in_the_environment_of_the_program() {
    let prefix = tempfile::tempdir().unwrap();
    let wheel = prefix.path().join("lib/python3.13/site-packages/nvidia/cu13/lib");
    fs::create_dir_all(&wheel).unwrap();
    assert_eq!(wheel_folders(&prefix.path().join("bin/orihon")), [wheel]);
    assert!(wheel_folders(&prefix.path().join("other/bin/orihon")).is_empty());
}
