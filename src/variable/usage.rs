//! Counts of variables and their bytes.

use super::Variable;

/// How many variables there are at one instant, and their bytes of data.
///
/// External variables are those with negative ids. A tensor counts once for each variable that
/// holds it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// The number of external variables.
    pub external_entries: usize,
    /// The number of internal variables.
    pub internal_entries: usize,
    /// The bytes in external variables.
    pub external_bytes: usize,
    /// The bytes in internal variables.
    pub internal_bytes: usize,
}

impl Usage {
    /// The number of variables.
    pub fn entries(&self) -> usize {
        self.external_entries + self.internal_entries
    }

    /// The bytes in all variables.
    pub fn bytes(&self) -> usize {
        self.external_bytes + self.internal_bytes
    }

    pub(super) fn add(&mut self, variable: &Variable) {
        let (entries, bytes) = self.side(variable);
        *entries += 1;
        *bytes += variable.nbytes();
    }

    pub(super) fn subtract(&mut self, variable: &Variable) {
        let (entries, bytes) = self.side(variable);
        *entries -= 1;
        *bytes -= variable.nbytes();
    }

    fn side(&mut self, variable: &Variable) -> (&mut usize, &mut usize) {
        if variable.is_external() {
            (&mut self.external_entries, &mut self.external_bytes)
        } else {
            (&mut self.internal_entries, &mut self.internal_bytes)
        }
    }
}
