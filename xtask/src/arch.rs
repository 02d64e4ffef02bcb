//! The processors that we build for.

use std::{env, fmt};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Arch {
    #[value(alias = "x86_64")]
    Amd64,
    #[value(alias = "aarch64")]
    Arm64,
}

impl Arch {
    pub const ALL: [Self; 2] = [Self::Amd64, Self::Arm64];

    pub fn of_host() -> Self {
        if env::consts::ARCH == Self::Arm64.machine() { Self::Arm64 } else { Self::Amd64 }
    }

    /// By a program's ELF header.
    pub fn of_program(program: &[u8]) -> Option<Self> {
        match program.strip_prefix(b"\x7fELF")?.get(14..16)? {
            [62, 0] => Some(Self::Amd64),
            [183, 0] => Some(Self::Arm64),
            _ => None,
        }
    }

    pub fn is_foreign(self) -> bool {
        self != Self::of_host()
    }

    /// As `uname -m` says it.
    pub fn machine(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64",
            Self::Arm64 => "aarch64",
        }
    }

    pub fn target(self) -> String {
        format!("{}-unknown-linux-gnu", self.machine())
    }

    /// The C compiler for it, which is also the linker.
    pub fn compiler(self) -> String {
        format!("{}-linux-gnu-gcc", self.machine())
    }
}

/// As Debian and container images say it.
impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        })
    }
}
