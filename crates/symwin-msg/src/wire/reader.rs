//! Reading fields from bytes that may be too short.

use super::Parsed;

pub(crate) struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn bytes(&mut self, len: usize) -> Parsed<&'a [u8]> {
        let left = self.0.len();
        self.0.split_off(..len).ok_or_else(|| format!("{len} bytes were due, but {left} are left"))
    }

    pub fn array<const N: usize>(&mut self) -> Parsed<[u8; N]> {
        self.bytes(N).map(|bytes| std::array::from_fn(|i| bytes[i]))
    }

    pub fn u8(&mut self) -> Parsed<u8> {
        self.array().map(u8::from_le_bytes)
    }

    pub fn u32(&mut self) -> Parsed<u32> {
        self.array().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Parsed<u64> {
        self.array().map(u64::from_le_bytes)
    }

    pub fn size(&mut self) -> Parsed<usize> {
        self.u64().map(|size| size.try_into().unwrap_or(usize::MAX))
    }

    pub fn end(self) -> Parsed<()> {
        if self.0.is_empty() { Ok(()) } else { Err(format!("{} bytes are spare", self.0.len())) }
    }
}
