use ferrybus_core::BoxError;

use super::HandlerError;

/// A function or closure that can be a handler with these arguments and the error `R`. You never
/// implement it.
///
/// | Form | Its error |
/// |---|---|
/// | An `async fn` | [`HandlerError`], `anyhow::Error`, or any other error |
/// | A closure, such as `async move \|event, cx\| { ... }` | [`HandlerError`], into which `?` turns any error |
///
/// A handler is cloned for each call, so that its future can own what the closure captured. Capture
/// things whose clones are cheap and share their contents: a pool, a client, or an `Arc`. A change to
/// any other captured value lasts for one call.
#[diagnostic::on_unimplemented(
    message = "this function cannot be a handler",
    label = "not a handler",
    note = "a handler is cloned for each call, so a closure must capture only `Clone + Send + Sync` values: wrap any other in an `Arc`",
    note = "a function that returns a handler must say `impl Fn(..) -> .. + Clone + Send + Sync`",
    note = "a closure must return `HandlerResult`, and only an `async fn` may return `anyhow::Result`: end the closure with `Ok(work().await?)`"
)]
pub trait Handler<Arguments, R>: Clone + Send + Sync + 'static {}

/// A bare `Ok(())` does not say what a closure's error is, and must need no annotation. So only an
/// `async fn` may choose: a closure that is written in the call is only `FnOnce`, and one that
/// captures a handle is not `Copy`.
pub trait MayFailWith<Arguments, R> {}

impl<F, Arguments> MayFailWith<Arguments, HandlerError> for F {}

/// This covers the closures that are left, which capture nothing and are bound to a variable. The
/// bound always holds, but where `R` is still unknown the compiler takes it from the `dyn` type.
pub trait DefaultsTo<R> {
    type Unit;
}

impl<D: ?Sized, R> DefaultsTo<R> for D {
    type Unit = ();
}

macro_rules! handler {
    ($($argument:ident),+) => {
        #[diagnostic::do_not_recommend]
        impl<F, $($argument,)+ Fut, T, R> Handler<($($argument,)+), R> for F
        where
            F: FnOnce($($argument),+) -> Fut + Clone + Send + Sync + 'static,
            Fut: Future<Output = Result<T, R>>,
            F: MayFailWith<($($argument,)+), R>,
            dyn DefaultsTo<HandlerError, Unit = ()>: DefaultsTo<R, Unit = ()>,
        {
        }

        impl<F, $($argument,)+ Fut, R: Into<BoxError>> MayFailWith<($($argument,)+), R> for F where
            F: Fn($($argument),+) -> Fut + Copy
        {
        }
    };
}

handler!(A);
handler!(A, B);
handler!(A, B, C);
