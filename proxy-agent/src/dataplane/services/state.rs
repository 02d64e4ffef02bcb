//! What the writer knows of the maps, and so what it may delete and when it must compare.

/// How many rows a reconciliation may read, on average. Larger maps wait for their turn, so an
/// idle agent costs the same at any size.
pub const READS_PER_RECONCILIATION: u32 = 1 << 15;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// A planned Service may have rows left by an earlier agent, which only a comparison finds.
    Adopted,
    /// The frontends of the planned Services refer to the planned sets, and to no others.
    InSync { read_budget: u32 },
    /// A write has failed, so a frontend may still refer to an earlier set.
    Diverged,
}

#[derive(Clone, Copy, Debug)]
pub enum Event {
    /// A plan has replaced a Service that an earlier agent wrote.
    TookOver,
    WriteFailed,
    ReconciliationBegan,
    /// The maps were compared with the plans, and every difference was repaired.
    Compared,
}

impl State {
    #[must_use]
    pub fn step(self, event: Event) -> Self {
        match (self, event) {
            (_, Event::Compared) => Self::InSync { read_budget: 0 },
            (_, Event::WriteFailed) => Self::Diverged,
            (Self::InSync { .. }, Event::TookOver) => Self::Adopted,
            (Self::InSync { read_budget }, Event::ReconciliationBegan) => {
                Self::InSync { read_budget: read_budget.saturating_add(READS_PER_RECONCILIATION) }
            }
            (Self::Adopted | Self::Diverged, Event::TookOver | Event::ReconciliationBegan) => self,
        }
    }

    /// Whether a set that no plan names is sure to be unused.
    pub fn is_in_sync(self) -> bool {
        matches!(self, Self::InSync { .. })
    }

    /// Whether it is time to compare maps that hold this many rows.
    pub fn is_comparison_due(self, rows: u32) -> bool {
        match self {
            Self::InSync { read_budget } => read_budget >= rows,
            Self::Adopted | Self::Diverged => true,
        }
    }
}
