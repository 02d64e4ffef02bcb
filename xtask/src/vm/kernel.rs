//! Finding and unpacking kernels.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Stdio,
};

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

use crate::{
    arch::Arch,
    host,
    process::{Run, command, step},
    setup::debian,
};

/// Drivers for real hardware, which are most of a package and of no use in a guest.
const UNUSED: [&str; 8] = [
    "sound",
    "drivers/gpu",
    "drivers/iio",
    "drivers/infiniband",
    "drivers/media",
    "drivers/net/ethernet",
    "drivers/net/wireless",
    "drivers/scsi",
];

pub struct Kernel {
    pub image: PathBuf,
    pub modules: Option<Modules>,
}

/// The modules in `<root>/lib/modules/<release>`.
pub struct Modules {
    root: PathBuf,
    release: String,
}

impl Kernel {
    /// The oldest kernel that the agent supports, and one with TCX.
    pub const SUPPORTED: [&str; 2] = ["6.1", "6.12"];

    pub fn get(name: &str, arch: Arch) -> Result<Self> {
        let file = Path::new(name);
        if !file.is_file() {
            let is_series = name.split('.').all(|part| part.parse::<u8>().is_ok());
            ensure!(is_series, "{name:?} is neither a file nor a kernel series such as 6.1");
            Self::cached(&format!("{name}-{arch}"), |folder| download(name, arch, folder))
        } else if name.ends_with(".deb") {
            Self::cached(&format!("{:x}", Sha256::digest(fs::read(file)?)), |_| Ok(file.into()))
        } else {
            Ok(Self::from_image(file.canonicalize()?))
        }
    }

    /// `<root>/boot/vmlinuz-<release>` may have modules. Any other image has its drivers built in.
    fn from_image(image: PathBuf) -> Self {
        let modules = || {
            let release = image.file_name()?.to_str()?.strip_prefix("vmlinuz-")?.into();
            Some(Modules { root: image.parent()?.parent()?.into(), release })
        };
        Self { modules: modules().filter(|modules| modules.folder().is_dir()), image }
    }

    fn cached(key: &str, package: impl FnOnce(&Path) -> Result<PathBuf>) -> Result<Self> {
        let root = host::cache(&format!("linux-{key}"));
        if !root.exists() {
            let staging = host::staging()?;
            let package = package(staging.path())?;
            let unpacked = staging.path().join("root");
            step(format!("Unpacking the kernel into {}", root.display()), || {
                unpack(&package, &unpacked)
            })?;
            fs::rename(unpacked, &root)?;
        }
        Self::in_tree(&root)
    }

    fn in_tree(root: &Path) -> Result<Self> {
        let files = fs::read_dir(root.join("boot")).into_iter().flatten().flatten();
        let mut images =
            files.filter(|file| file.file_name().to_string_lossy().starts_with("vmlinuz"));
        Ok(Self::from_image(images.next().context("the package has no /boot/vmlinuz-*")?.path()))
    }
}

impl Modules {
    pub fn folder(&self) -> PathBuf {
        self.root.join("lib/modules").join(&self.release)
    }

    /// The files of some modules and of those they depend on, in loading order.
    pub fn files(&self, names: &[&str]) -> Result<Vec<PathBuf>> {
        let plan = command("modprobe")
            .args(["--all", "--show-depends", "--config=/dev/null", "--set-version", &self.release])
            .arg("--dirname")
            .arg(&self.root)
            .args(names)
            .read()
            .with_context(|| format!("a guest's kernel needs {}", names.join(", ")))?;
        let mut files = Vec::new();
        for file in plan.lines().filter_map(|line| line.strip_prefix("insmod ")) {
            let file = PathBuf::from(file.trim_end());
            if !files.contains(&file) {
                files.push(file);
            }
        }
        Ok(files)
    }
}

fn download(series: &str, arch: Arch, folder: &Path) -> Result<PathBuf> {
    // The generic flavour: the cloud one has no 9p.
    let pattern =
        format!(r"^linux-image-{}\.[0-9]+[-+](deb)?[0-9]+-{arch}$", series.replace('.', r"\."));
    let found = debian::search(arch, &pattern, &format!("a Linux {series} image"));
    let newest = found.and_then(|packages| {
        packages.into_iter().max_by_key(|name| numbers(name)).context("apt knows no such package")
    });
    let package = newest.with_context(|| {
        format!(
            "cannot get Linux {series}, which Debian 12 packages. Name a kernel with \
             `cargo xtask vm --kernel FILE`, or do without by `cargo xtask test --no-vm`"
        )
    })?;
    let files =
        step(format!("Downloading {package}"), || debian::download(arch, &[package], folder))?;
    files.into_iter().next().context("apt downloaded nothing")
}

fn numbers(name: &str) -> Vec<u32> {
    name.split(|letter: char| !letter.is_ascii_digit()).filter_map(|n| n.parse().ok()).collect()
}

fn unpack(package: &Path, root: &Path) -> Result<()> {
    fs::create_dir(root)?;
    let mut reader = command("dpkg-deb");
    reader.arg("--fsys-tarfile").arg(package).stdout(Stdio::piped());
    let mut reader = reader.spawn().context("cannot run dpkg-deb")?;
    let extracted = command("tar")
        .args(["--extract", "--no-same-owner", r"--transform=s,^\./usr/lib/modules,./lib/modules,"])
        .args(UNUSED.map(|folder| format!("--exclude=kernel/{folder}")))
        .current_dir(root)
        .stdin(reader.stdout.take().context("dpkg-deb has no output")?)
        .run();
    ensure!(reader.wait()?.success(), "cannot read {} as a package", package.display());
    extracted?;
    match Kernel::in_tree(root)?.modules {
        Some(modules) => command("depmod").arg("--basedir").arg(root).arg(modules.release).run(),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn releases_compare_as_numbers() {
        assert!(numbers("linux-image-6.1.0-9-amd64") < numbers("linux-image-6.1.0-59-amd64"));
    }

    #[test]
    fn a_mistyped_file_is_not_taken_for_a_series() {
        let error = Kernel::get("../vmlinuz-none", Arch::Amd64).err().unwrap();
        assert!(error.to_string().contains("neither a file nor a kernel series"), "{error}");
    }
}
