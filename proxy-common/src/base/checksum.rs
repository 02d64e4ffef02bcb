//! Incremental checksum arithmetic.

use core::ops::{Add, Neg, Sub};

use crate::base::net::Addr;

/// A one's-complement sum, as the Internet checksum uses. Words are added as they lie in memory,
/// so results are in network byte order on any host.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sum(u64);

impl Sum {
    pub fn of_words(words: &[u32]) -> Self {
        Self(words.iter().map(|&word| u64::from(word)).sum())
    }

    /// The sum of an IPv4 address is that of its own four bytes: the mapped prefix adds a zero.
    pub fn of_addr(addr: Addr) -> Self {
        Self::of_words(&addr.words())
    }

    pub fn of_field(field: [u8; 2]) -> Self {
        Self(u16::from_ne_bytes(field).into())
    }

    /// The form that the kernel's checksum helpers take.
    pub fn fold32(self) -> u32 {
        let once = (self.0 & 0xffff_ffff) + (self.0 >> 32);
        ((once & 0xffff_ffff) + (once >> 32)) as u32
    }

    pub fn fold(self) -> [u8; 2] {
        let sum = self.fold32();
        let once = (sum & 0xffff) + (sum >> 16);
        (((once & 0xffff) + (once >> 16)) as u16).to_ne_bytes()
    }

    /// One's complement has two zeros.
    pub fn is_zero(self) -> bool {
        u16::from_ne_bytes(self.fold()).wrapping_add(1) <= 1
    }

    /// The checksum field for data with this sum.
    pub fn checksum(self) -> [u8; 2] {
        self.fold().map(|byte| !byte)
    }

    /// What `checksum` becomes when the sum of its data changes by `self` (RFC 1624).
    pub fn applied_to(self, checksum: [u8; 2]) -> [u8; 2] {
        (self - Self::of_field(checksum)).checksum()
    }
}

impl Add for Sum {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0 + other.0)
    }
}

impl Neg for Sum {
    type Output = Self;

    fn neg(self) -> Self {
        Self((!self.fold32()).into())
    }
}

impl Sub for Sum {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.add(other.neg())
    }
}

/// The change in an SCTP packet's CRC32c when its first four bytes, the ports, change.
///
/// A CRC is linear, so the change is the flipped bits times x^(8 × length). That takes
/// [`CrcChange::STEPS`] steps of square-and-multiply, and never reads the payload.
pub struct CrcChange {
    value: u32,
    power: u32,
    length: u16,
}

impl CrcChange {
    pub const STEPS: u32 = u16::BITS;

    pub fn new(old_ports: [u8; 4], new_ports: [u8; 4], length: u16) -> Self {
        let value = u32::from_le_bytes(old_ports) ^ u32::from_le_bytes(new_ports);
        Self { value, power: 1 << (31 - 8), length }
    }

    pub fn step(&mut self) {
        if self.length & 1 == 1 {
            self.value = multiply(self.value, self.power);
        }
        self.power = multiply(self.power, self.power);
        self.length >>= 1;
    }

    pub fn applied_to(&self, crc: [u8; 4]) -> [u8; 4] {
        (u32::from_le_bytes(crc) ^ self.value).to_le_bytes()
    }
}

/// The CRC32c of a few words, as an SCTP header holds it.
pub fn crc32c<const N: usize>(words: [[u8; 4]; N]) -> [u8; 4] {
    const X_TO_THE_32: u32 = CASTAGNOLI as u32;
    let absorb = |crc, word| multiply(crc ^ u32::from_le_bytes(word), X_TO_THE_32);
    (!words.into_iter().fold(!0, absorb)).to_le_bytes()
}

const CASTAGNOLI: u64 = 0x82f6_3b78;

/// Multiplies modulo the Castagnoli polynomial. The highest bit is the coefficient of x^0.
#[inline(never)]
fn multiply(a: u32, b: u32) -> u32 {
    // Products instead of branches, each of which would double the verifier's paths.
    let (mut b, mut product) = (u64::from(b), 0);
    for bit in (0..32).rev() {
        product ^= b * core::hint::black_box(u64::from(a) >> bit & 1);
        b = (b >> 1) ^ (CASTAGNOLI * core::hint::black_box(b & 1));
    }
    product as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_checksum_of_a_known_ipv4_header_is_right() {
        let header: [u8; 20] =
            [0x45, 0, 0, 0x73, 0, 0, 0x40, 0, 0x40, 0x11, 0, 0, 192, 168, 0, 1, 192, 168, 0, 199];
        let words: [u32; 5] = bytemuck::cast(header);
        assert_eq!(Sum::of_words(&words).checksum(), [0xb8, 0x61]);
    }

    #[test]
    fn an_incremental_update_equals_a_fresh_sum() {
        let samples = [0, 1, 0xffff, 0xffff_0000, u32::MAX, 0x1234_abcd];
        for (old, new) in samples.into_iter().flat_map(|old| samples.map(|new| (old, new))) {
            let before = Sum::of_words(&[0x4500, old]).checksum();
            let change = Sum::of_words(&[new]) - Sum::of_words(&[old]);
            assert_eq!(change.applied_to(before), Sum::of_words(&[0x4500, new]).checksum());
        }
    }

    fn crc_by_bits(bytes: &[u8]) -> [u8; 4] {
        let shift = |crc: u32, _| (crc >> 1) ^ (0x82f6_3b78 * (crc & 1));
        (!bytes.iter().fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), shift)))
            .to_le_bytes()
    }

    #[test]
    fn a_changed_port_gives_the_crc_of_the_changed_packet() {
        assert_eq!(crc_by_bits(b"123456789"), 0xe306_9283_u32.to_le_bytes());
        assert_eq!(crc32c([*b"1234", *b"5678"]), crc_by_bits(b"12345678"));
        for length in [12, 13, 1500, u16::MAX] {
            let mut buffer = [0xa7; u16::MAX as usize];
            let packet = &mut buffer[..length.into()];
            let before = crc_by_bits(packet);
            let mut change = CrcChange::new([0xa7; 4], [0x27, 0x10, 0, 80], length);
            (0..CrcChange::STEPS).for_each(|_| change.step());
            packet[..4].copy_from_slice(&[0x27, 0x10, 0, 80]);
            assert_eq!(change.applied_to(before), crc_by_bits(packet), "{length} bytes");
        }
    }
}
