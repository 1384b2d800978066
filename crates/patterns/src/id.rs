use ferrybus_core::{Error, ErrorKind, Result};

/// Refuses an id that an index or PostgreSQL's text could not keep as it is.
pub(crate) fn check_id(of: &str, id: &str) -> Result<()> {
    if id.is_empty() || id.len() > 512 || id.contains('\0') {
        let text = format!("the id of {of} needs 1 to 512 bytes, and no NUL");
        return Err(Error::new(ErrorKind::Config, text));
    }
    Ok(())
}
