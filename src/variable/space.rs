//! The two kinds of [`Variables`].

use std::sync::Arc;

use super::Variable;
use super::interface::{Scope, Sealed, Variables};
use super::layer::Layer;
use super::stack::Stack;
use crate::device::Device;
use crate::holder::Snapshot;
use crate::tensor::BufferPool;

/// The variables of one graph. The methods are those of [`Variables`].
///
/// Cloning is O(1). The clone has the same variables, stash and flow path, each as it was at one
/// instant, and is independent from then on. It shares the workspace, and tracks no lists.
///
/// ```
/// use tensorhold::{Tensor, Variable, VariableSpace, Variables, ndarray::arr0};
///
/// let space = VariableSpace::new();
/// space.put(1, Variable::new(Tensor::from(arr0(0.5))).named("alpha"))?;
/// space.put((1, 0), Tensor::from(arr0(0.25)))?;
///
/// assert_eq!(space.get("alpha")?.tensor(), Some(&Tensor::from(arr0(0.25))));
/// assert_eq!((space.len(), space.usage().internal_bytes), (1, 8));
/// # Ok::<(), tensorhold::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct VariableSpace(Scope);

impl VariableSpace {
    /// An empty space.
    pub fn new() -> Self {
        Self(Scope::new(Stack::new(None, Layer::default())))
    }

    /// Uses `pool`, which others may share, as the [workspace](Variables::workspace).
    #[must_use]
    pub fn with_workspace(mut self, pool: Arc<BufferPool>) -> Self {
        self.0.workspace = pool;
        self
    }
}

impl Default for VariableSpace {
    fn default() -> Self {
        Self::new()
    }
}

/// Shares the snapshot's tensors as named, external variables, with ids -1, -2 and so on in the
/// order of their names. This is O(n): make one space for each version, not for each request.
impl<D: Device> From<&Snapshot<D>> for VariableSpace {
    fn from(snapshot: &Snapshot<D>) -> Self {
        let space = Self::new();
        for (number, (name, tensor)) in (1..).zip(snapshot.iter()) {
            space
                .0
                .stack
                .put((-number, 0), Variable::new(tensor.clone()).named(name));
        }
        space
    }
}

/// A private layer of variables over shared ones. The methods are those of [`Variables`].
///
/// Reads look here first and then in the backing, whose later changes show through. Writes stay
/// here: they hide the backing's variables and never alter them. Making or cloning a proxy costs
/// the same however many variables there are. A clone has the same backing, and otherwise is like
/// a [`VariableSpace`]'s.
///
/// ```
/// use std::sync::Arc;
/// use tensorhold::{Tensor, VariableProxy, VariableSpace, Variables, ndarray::arr0};
///
/// let weights = Arc::new(VariableSpace::new());
/// weights.put(-1, Tensor::from(arr0(2)))?;
///
/// let request = VariableProxy::new(weights.clone());
/// request.put(1, Tensor::from(arr0(6)))?;
/// assert!(request.contains(-1) && request.contains(1));
/// assert!(!weights.contains(1));
/// # Ok::<(), tensorhold::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct VariableProxy(Scope);

impl VariableProxy {
    /// An empty layer over a space or another proxy, whose variables it keeps alive.
    pub fn new(backing: Arc<impl Variables>) -> Self {
        let stack = Stack::new(Some(&backing.scope().stack), Layer::default());
        Self(Scope::new(stack))
    }

    /// Uses `pool`, which others may share, as the [workspace](Variables::workspace).
    #[must_use]
    pub fn with_workspace(mut self, pool: Arc<BufferPool>) -> Self {
        self.0.workspace = pool;
        self
    }
}

/// A proxy over an empty space.
impl Default for VariableProxy {
    fn default() -> Self {
        Self::new(Arc::new(VariableSpace::new()))
    }
}

impl Sealed for VariableSpace {
    fn scope(&self) -> &Scope {
        &self.0
    }
}

impl Sealed for VariableProxy {
    fn scope(&self) -> &Scope {
        &self.0
    }
}

impl Variables for VariableSpace {}

impl Variables for VariableProxy {}
