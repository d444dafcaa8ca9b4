//! Names for prefixes, one for each whole block.

/// Identifies a block's tokens and all before them. The hash is cryptographic because a collision
/// would show one user's context to another.
pub type PrefixHash = blake3::Hash;

/// The hashes of one sequence, extended as its tokens become known.
pub struct Prefixes {
    salt: PrefixHash,
    hashes: Vec<PrefixHash>,
}

impl Prefixes {
    /// The same tokens have other keys under `long_rope`.
    pub fn new(salt: &str, long_rope: bool) -> Self {
        let salt =
            blake3::Hasher::new().update(&[long_rope.into()]).update(salt.as_bytes()).finalize();
        Self { salt, hashes: Vec::new() }
    }

    /// A hash for each whole block of `tokens`, which begin as they did in every earlier call.
    pub fn of(&mut self, tokens: &[u32], block_tokens: usize) -> &[PrefixHash] {
        for block in tokens.chunks_exact(block_tokens).skip(self.hashes.len()) {
            let before = self.hashes.last().unwrap_or(&self.salt);
            self.hashes.push(blake3::keyed_hash(before.as_bytes(), bytemuck::cast_slice(block)));
        }
        &self.hashes[..tokens.len() / block_tokens]
    }
}
