//! How many problems the health reports name.

use std::fmt;

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric},
    metrics::{MetricType::Gauge, gauge::ConstGauge},
};
use strum::VariantNames;

use crate::problems::{Problems, Work};

impl Collector for Problems {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let help = "Problems that the health reports name, by the work that fails.";
        let mut gauges = encoder.encode_descriptor("problems", help, None, Gauge)?;
        Work::VARIANTS.iter().try_for_each(|&work| {
            let count = ConstGauge::new(self.count(work) as u32);
            count.encode(gauges.encode_family(&[("work", work)])?)
        })
    }
}
