//! Exporting, importing and archiving.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ferrybus::DeadLetters;
use tempfile::NamedTempFile;

use super::change::watch;
use super::look::{NO_MATCH, warn_if_partial};
use crate::query::Query;
use crate::terminal::counted;

pub async fn export(queue: &DeadLetters, query: &Query, path: Option<PathBuf>) -> Result<()> {
    // The file gets its name only when it is whole.
    let begin = |path: &Path| {
        ensure!(!path.exists(), "it exists already");
        Ok(NamedTempFile::new_in(path.parent().unwrap_or(path))?)
    };
    let draft = path
        .as_deref()
        .map(|path| begin(path).with_context(|| format!("cannot write {}", path.display())))
        .transpose()?;
    let filter = query.checked_filter(queue).await?;
    let (count, partial) = match &draft {
        Some(draft) => queue.export(&filter, BufWriter::new(draft)).await?,
        None => queue.export(&filter, BufWriter::new(io::stdout())).await?,
    };
    warn_if_partial(partial.as_deref());
    ensure!(count > 0 || query.is_empty(), NO_MATCH);
    if let Some((draft, path)) = draft.zip(path) {
        draft.as_file().sync_all()?;
        draft.persist_noclobber(path)?;
    }
    eprintln!("exported {}", counted(count, "dead letter"));
    Ok(())
}

/// An import reads its input twice, which a pipe does not allow.
fn copy_of(mut input: impl Read) -> io::Result<File> {
    let mut copy = tempfile::tempfile()?;
    io::copy(&mut input, &mut copy)?;
    copy.rewind().map(|()| copy)
}

pub async fn import(queue: DeadLetters, path: Option<PathBuf>) -> Result<()> {
    let file = match path {
        Some(path) => {
            let opened = if path.is_file() {
                File::open(&path)
            } else {
                File::open(&path).and_then(copy_of)
            };
            opened.with_context(|| format!("cannot read {}", path.display()))?
        }
        None => copy_of(io::stdin())?,
    };
    watch(queue, "imported", None, async |queue| queue.import(BufReader::new(file)).await)
        .await
        .map(drop)
}

pub async fn archive(queue: DeadLetters, query: &Query, url: &str) -> Result<()> {
    let filter = query.checked_filter(&queue).await?;
    let archive = ferrybus::connect(url).await.context("cannot open the archive")?;
    let moved =
        watch(queue, "archived", None, async |queue| queue.archive(&filter, &archive).await).await;
    archive.close().await;
    ensure!(moved? > 0 || query.is_empty(), NO_MATCH);
    Ok(())
}
