//! Named points at which the fault tests kill the agent.

use std::{env, sync::LazyLock};

use nix::sys::signal::{Signal, raise};

/// The variable that names the point. It is no setting, so it lacks the settings' prefix.
const VARIABLE: &str = "LAB_KILL_AT";

/// Dies as by `kill -9` if the environment names this point, in a build with the feature `kill-points`.
pub fn reached(point: &str) {
    static CHOSEN: LazyLock<Option<String>> = LazyLock::new(|| env::var(VARIABLE).ok());
    if cfg!(feature = "kill-points") && CHOSEN.as_deref() == Some(point) {
        tracing::error!("{VARIABLE} kills the agent at {point}");
        let _ = raise(Signal::SIGKILL);
    }
}
