use std::any::Any;
use std::sync::Arc;

/// The values that middleware has attached to one attempt. It is a list, newest first, so that an
/// attempt with none allocates nothing and a clone is one pointer.
#[derive(Clone, Default)]
pub(crate) struct Extensions(Option<Arc<Entry>>);

struct Entry {
    value: Box<dyn Any + Send + Sync>,
    older: Extensions,
}

impl Extensions {
    pub fn insert<T: Send + Sync + 'static>(&mut self, value: T) {
        let older = std::mem::take(self);
        self.0 = Some(Arc::new(Entry { value: Box::new(value), older }));
    }

    pub fn get<T: 'static>(&self) -> Option<&T> {
        let mut entries = std::iter::successors(self.0.as_deref(), |it| it.older.0.as_deref());
        entries.find_map(|entry| entry.value.downcast_ref())
    }
}
