//! What tells one call from another.

/// No lowering asks for more of an address than this.
pub(crate) const KEPT_ALIGNMENT: usize = 256;

/// Calls with the same `words` have the same launches, but for the addresses in those.
pub(crate) struct Key {
    pub words: Vec<u64>,
    /// Each that is not null, once.
    pub addresses: Vec<usize>,
}

impl Key {
    pub fn new() -> Self {
        Self { words: Vec::with_capacity(96), addresses: Vec::with_capacity(16) }
    }

    pub fn extend(&mut self, words: impl IntoIterator<Item = u64>) {
        self.words.extend(words);
    }

    /// The words get only what a lowering may go by: whether it is null, its alignment, and which other it equals.
    pub fn add_address(&mut self, address: usize) {
        if address == 0 {
            return self.words.push(0);
        }
        let index = self.addresses.iter().position(|&known| known == address).unwrap_or(self.addresses.len());
        if index == self.addresses.len() {
            self.addresses.push(address);
        }
        self.words.push(((index + 1) * KEPT_ALIGNMENT + address % KEPT_ALIGNMENT) as u64);
    }
}
