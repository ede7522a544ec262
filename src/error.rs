//! The crate's one error type.

use std::io;
use std::path::PathBuf;

/// The result of an operation that can be refused.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation was refused. A refused operation changes nothing that others can see, though a
/// refused [commit](crate::Writer::commit) discards its writer's changes, and a refused
/// [collapse](crate::AveragingProxy::collapse) may first have finished another thread's.
///
/// A field named `table` is always a position among the tables of a round, and `table_name` the
/// name of a store's table.
///
/// An error that your own closure or supplier returns comes back as it is.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No tensor, or no table of an embedding store, has this name.
    #[error("no {what} is named `{name}`")]
    #[non_exhaustive]
    NotFound {
        /// What was asked for: "tensor" or "table".
        what: &'static str,
        /// The name that was asked for.
        name: String,
    },

    /// A tensor was read as another element type than it has.
    #[error("the tensor holds {actual} elements, not {requested}")]
    #[non_exhaustive]
    WrongType {
        /// The type that was asked for.
        requested: &'static str,
        /// The tensor's type.
        actual: &'static str,
    },

    /// A device number is out of range.
    #[error("there is no device {device}: the number of devices is {count}")]
    #[non_exhaustive]
    NoSuchDevice {
        /// The number that was asked for.
        device: usize,
        /// How many devices there are.
        count: usize,
    },

    /// A device could not make a replica.
    #[error("cannot upload {} to device {device}: {cause}", quoted_or(.name, "the tensor"))]
    #[non_exhaustive]
    Upload {
        /// The tensor's name, if it has one.
        name: Option<String>,
        /// The device's number.
        device: usize,
        /// What the device said.
        cause: Box<Error>,
    },

    /// There is no usable CUDA driver, or it refused a call.
    #[error("CUDA cannot {action}: {reason}")]
    #[non_exhaustive]
    Cuda {
        /// What was being done.
        action: &'static str,
        /// What the driver said.
        reason: String,
    },

    /// A write met a name that is bound to a supplier.
    #[error("`{name}` is bound to a supplier; remove it before storing a tensor there")]
    #[non_exhaustive]
    Supplied {
        /// The name that has the supplier.
        name: String,
    },

    /// Suppliers call each other in a cycle, or in a chain past the limit.
    #[error("cannot supply `{name}`: suppliers have nested more than {limit} deep, as in a cycle")]
    #[non_exhaustive]
    SupplierCycle {
        /// The name that was refused.
        name: String,
        /// How deep suppliers may nest.
        limit: usize,
    },

    /// A row number is out of range.
    #[error("there is no row {row}{}: the number of rows is {rows}", of_table(*.table))]
    #[non_exhaustive]
    NoSuchRow {
        /// The row that was asked for.
        row: usize,
        /// How many rows the table has.
        rows: usize,
        /// The table's position in a round that has several.
        table: Option<usize>,
    },

    /// Another writer has this key.
    #[error("another writer has key {key}; commit or drop it first")]
    #[non_exhaustive]
    KeyInUse {
        /// The key that was asked for.
        key: u64,
    },

    /// A table or a store is in a use that excludes this one.
    #[error("{} is busy: {reason}", .table.map_or(format!("the {what}"), |t| format!("table {t}")))]
    #[non_exhaustive]
    Busy {
        /// What is busy: "table" or "store".
        what: &'static str,
        /// What is using it.
        reason: &'static str,
        /// The table's position in a round that has several.
        table: Option<usize>,
    },

    /// A row holds a NaN or an infinity.
    #[error("{} holds a NaN or an infinity; it was not applied", row_of(*.row, *.table, *.key))]
    #[non_exhaustive]
    NotFinite {
        /// The lowest such row.
        row: usize,
        /// The key of the writer that made it, if it is a writer's copy.
        key: Option<u64>,
        /// The table's position in a round that has several.
        table: Option<usize>,
    },

    /// A row is longer than the table's norm limit.
    #[error(
        "{} has norm {norm}, above the limit of {limit}; it was not applied",
        row_of(*.row, *.table, *.key)
    )]
    #[non_exhaustive]
    NormLimit {
        /// The lowest such row.
        row: usize,
        /// The key of the writer that made it, if it is a writer's copy.
        key: Option<u64>,
        /// The table's position in a round that has several.
        table: Option<usize>,
        /// The row's Euclidean norm.
        norm: f64,
        /// The table's limit.
        limit: f64,
    },

    /// Copies of rows would take more memory than the table allows.
    #[error(
        "with those of key {key}, copies{} would take {needed} bytes, above the limit of {limit} \
         (in a round, a worker's share); collapse sooner, or raise the table's `with_copy_memory_limit`",
        of_table(*.table)
    )]
    #[non_exhaustive]
    CopyLimit {
        /// The key of the writer that was refused.
        key: u64,
        /// The table's position in a round that has several.
        table: Option<usize>,
        /// The bytes that the copies would take.
        needed: usize,
        /// The limit that applied.
        limit: usize,
    },

    /// A gradient or a row of an embedding store holds a NaN or an infinity, or a number that is too
    /// large for its table's element type.
    #[error("{}", not_finite_embedding(.what, .table_name, *.id, *.key))]
    #[non_exhaustive]
    NotFiniteEmbedding {
        /// What holds it: "gradient", "assigned row" or "updated row".
        what: &'static str,
        /// The table's name.
        table_name: String,
        /// The first such id of a call, or the lowest of a step. The gradient of an empty bag has none.
        id: Option<u64>,
        /// The key of the writer that was given it, unless a step computed it.
        key: Option<u64>,
    },

    /// A sharded store was asked for the row of an id that another rank holds, and that was not in
    /// this rank's last fetch. Fetch it, and open a new snapshot or writer.
    #[error(
        "id {id} of table `{table_name}` is on rank {owner}, and was not in the last fetch before \
         this snapshot or writer was opened"
    )]
    #[non_exhaustive]
    NotFetched {
        /// The table's name.
        table_name: String,
        /// The first such id of the call.
        id: u64,
        /// The rank that holds the id.
        owner: usize,
    },

    /// A store already has a table of this name.
    #[error("the store already has a table `{name}`")]
    #[non_exhaustive]
    TableExists {
        /// The name that was refused.
        name: String,
    },

    /// A collective call failed on one of the ranks, or a rank has left. All ranks name the same
    /// one. In a round, that rank gets its own error in place of this.
    #[error("rank {rank} failed: {reason}")]
    #[non_exhaustive]
    Rank {
        /// The rank that failed. If several did, it is usually the lowest.
        rank: usize,
        /// What that rank's error says.
        reason: String,
        /// This rank's own error, if the call failed here too.
        own: Option<Box<Error>>,
    },

    /// No variable has a key.
    #[error("there is no variable {}", variable(.name, *.address))]
    #[non_exhaustive]
    NoSuchVariable {
        /// The key, if it was a name.
        name: Option<String>,
        /// The key, if it was an address.
        address: Option<(i64, u32)>,
    },

    /// A proxy was asked to remove a variable that only its backing has.
    #[error("cannot remove variable {}: it belongs to the proxy's backing", variable(.name, *.address))]
    #[non_exhaustive]
    NotLocal {
        /// The key, if it was a name.
        name: Option<String>,
        /// The key, if it was an address.
        address: Option<(i64, u32)>,
    },

    /// A position in a list holds nothing.
    #[error("position {position} of the list is unwritten")]
    #[non_exhaustive]
    Unwritten {
        /// The position that was needed.
        position: usize,
    },

    /// The system could not read or write a file.
    #[error("cannot {action} `{}`: {cause}", .path.display())]
    #[non_exhaustive]
    Io {
        /// What was being done: "load" or "save".
        action: &'static str,
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },

    /// A file is not a checkpoint that we can take, or a format cannot hold what was to be saved.
    #[error("cannot {action} `{}`: {reason}", .path.display())]
    #[non_exhaustive]
    Checkpoint {
        /// What was being done: "load" or "save".
        action: &'static str,
        /// The file.
        path: PathBuf,
        /// The cause, in words.
        reason: String,
    },

    /// A store's folder has no save, or none of the step that was asked for.
    #[error("cannot load `{}`: {}", .path.display(), no_save(*.step, .kept))]
    #[non_exhaustive]
    NoSuchSave {
        /// The folder.
        path: PathBuf,
        /// The step that was asked for, unless the newest save was.
        step: Option<u64>,
        /// The steps that the folder does have.
        kept: Vec<u64>,
    },

    /// The folder that a follower follows now holds a model that it cannot serve in place of the old
    /// one. The follower goes on serving the old model, and a new follower can serve the new one.
    #[error("cannot load `{}`: it has another model, which needs a new follower: {reason}", .path.display())]
    #[non_exhaustive]
    OtherModel {
        /// The folder.
        path: PathBuf,
        /// How the two models differ.
        reason: String,
    },

    /// A store's folder has another run's saves, or another store has taken it over. Nothing was saved.
    #[error("cannot save `{}`: {reason}", .path.display())]
    #[non_exhaustive]
    FolderInUse {
        /// The folder.
        path: PathBuf,
        /// Who has it, and how to resume that run or to replace it.
        reason: String,
    },

    /// A checkpoint is past one of the limits in `checkpoint::Options`.
    #[error("`{}` needs `{option}` to be at least {needed}, and it is {limit}", .path.display())]
    #[non_exhaustive]
    CheckpointLimit {
        /// The file.
        path: PathBuf,
        /// The method that sets the limit.
        option: &'static str,
        /// How many the checkpoint has of what the limit counts.
        needed: u64,
        /// The limit that applied.
        limit: u64,
    },

    /// An argument makes no sense, or is past a stated limit.
    #[error("invalid {what}: {reason}")]
    #[non_exhaustive]
    Invalid {
        /// Which argument.
        what: &'static str,
        /// What was expected and what arrived.
        reason: String,
    },

    /// The system would not give the memory or the threads that were needed.
    #[error("cannot get {wanted}: {reason}")]
    #[non_exhaustive]
    Exhausted {
        /// What was asked for.
        wanted: String,
        /// What the system said.
        reason: String,
    },

    /// An error from outside this crate. See [`Error::other`].
    #[error(transparent)]
    Other(Box<dyn std::error::Error + Send + Sync>),
}

impl Error {
    /// Carries your own error, or a message, out of a closure, a supplier or a device.
    ///
    /// ```
    /// let error = tensorhold::Error::other("the loss diverged");
    /// assert_eq!(error.to_string(), "the loss diverged");
    /// ```
    pub fn other(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::Other(error.into())
    }

    #[cold]
    pub(crate) fn not_found(name: &str) -> Self {
        let (what, name) = ("tensor", name.into());
        Self::NotFound { what, name }
    }

    #[cold]
    pub(crate) fn no_such_table(name: &str) -> Self {
        let (what, name) = ("table", name.into());
        Self::NotFound { what, name }
    }

    #[cold]
    pub(crate) fn no_such_row(row: usize, rows: usize) -> Self {
        let table = None;
        Self::NoSuchRow { row, rows, table }
    }

    #[cold]
    pub(crate) fn busy(reason: &'static str) -> Self {
        let (what, table) = ("table", None);
        Self::Busy {
            what,
            reason,
            table,
        }
    }

    #[cold]
    pub(crate) fn rank(rank: usize, reason: String) -> Self {
        let own = None;
        Self::Rank { rank, reason, own }
    }

    #[cold]
    pub(crate) fn exhausted(wanted: String, cause: impl std::error::Error) -> Self {
        let reason = cause.to_string();
        Self::Exhausted { wanted, reason }
    }

    #[cold]
    pub(crate) fn out_of_memory(what: &str) -> Self {
        let (wanted, reason) = (format!("memory for {what}"), "the allocator refused".into());
        Self::Exhausted { wanted, reason }
    }

    /// Says which of a round's tables the error is about.
    #[cold]
    pub(crate) fn in_table(mut self, position: Option<usize>) -> Self {
        if let Self::NoSuchRow { table, .. }
        | Self::Busy { table, .. }
        | Self::NotFinite { table, .. }
        | Self::NormLimit { table, .. }
        | Self::CopyLimit { table, .. } = &mut self
        {
            *table = position;
        }
        self
    }

    /// Says which of a store's tables an invalid argument was for.
    #[cold]
    pub(crate) fn about_table(mut self, name: &str) -> Self {
        if let Self::Invalid { reason, .. } = &mut self {
            *reason = format!("for table `{name}`, {reason}");
        }
        self
    }

    #[cold]
    pub(crate) fn invalid(what: &'static str, reason: impl Into<String>) -> Self {
        let reason = reason.into();
        Self::Invalid { what, reason }
    }
}

/// So that `?` works on ndarray's changes of shape, in a closure that returns our [`Result`].
impl From<ndarray::ShapeError> for Error {
    fn from(error: ndarray::ShapeError) -> Self {
        Self::other(error)
    }
}

fn quoted_or(name: &Option<String>, otherwise: &str) -> String {
    name.as_ref()
        .map_or_else(|| otherwise.into(), |name| format!("`{name}`"))
}

fn variable(name: &Option<String>, address: Option<(i64, u32)>) -> String {
    quoted_or(name, &format!("{:?}", address.unwrap_or_default()))
}

fn not_finite_embedding(what: &str, table: &str, id: Option<u64>, key: Option<u64>) -> String {
    let id = id.map_or("an empty bag".into(), |id| format!("id {id}"));
    let subject = format!("the {what} of {id} in table `{table}`");
    match key {
        Some(key) => format!(
            "{subject} from key {key} holds a NaN, an infinity or a number too large for its element \
             type; the call was not applied"
        ),
        None => format!(
            "{subject}, or its optimiser's state, would overflow its element type; nothing was \
             published, and the step's gradients stay pending until `discard_gradients`"
        ),
    }
}

fn no_save(step: Option<u64>, kept: &[u64]) -> String {
    match step.filter(|_| !kept.is_empty()) {
        Some(step) => format!("it has no save of step {step}, only of {kept:?}"),
        None => "it has no save of a store".into(),
    }
}

fn of_table(table: Option<usize>) -> String {
    table.map_or_else(String::new, |table| format!(" of table {table}"))
}

fn row_of(row: usize, table: Option<usize>, key: Option<u64>) -> String {
    let table = of_table(table);
    match key {
        Some(key) => format!("the copy of row {row}{table} by key {key}"),
        None => format!("the new row {row}{table}"),
    }
}
