//! The usual `process_*` metrics, which dashboards for kube-proxy plot.

use std::{fmt, fs, time::Duration};

use jiff::Timestamp;
use nix::time::ClockId;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric},
    metrics::{MetricType, counter::ConstCounter, gauge::ConstGauge},
};

#[derive(Debug)]
pub struct Process {
    started: Timestamp,
}

impl Process {
    pub fn new() -> Self {
        Self { started: Timestamp::now() }
    }
}

impl Collector for Process {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        if let Ok(time) = ClockId::CLOCK_PROCESS_CPUTIME_ID.now() {
            let (name, help) = ("process_cpu_seconds", "CPU time that the agent has used.");
            ConstCounter::new(Duration::from(time).as_secs_f64())
                .encode(encoder.encode_descriptor(name, help, None, MetricType::Counter)?)?;
        }
        let open_files = fs::read_dir("/proc/self/fd").ok().map(|files| files.count() as i64);
        for (name, help, value) in [
            (
                "process_start_time_seconds",
                "When the agent started.",
                Some(self.started.as_second()),
            ),
            ("process_resident_memory_bytes", "The agent's resident memory.", resident_bytes()),
            ("process_open_fds", "The agent's open file descriptors.", open_files),
        ] {
            if let Some(value) = value {
                ConstGauge::new(value).encode(encoder.encode_descriptor(
                    name,
                    help,
                    None,
                    MetricType::Gauge,
                )?)?;
            }
        }
        Ok(())
    }
}

fn resident_bytes() -> Option<i64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?;
    Some(line.split_whitespace().next()?.parse::<i64>().ok()? * 1024)
}
