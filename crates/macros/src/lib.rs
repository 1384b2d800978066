//! The derives of ferrybus. Use them through the `ferrybus` crate.

use proc_macro::TokenStream;
use quote::{quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{DeriveInput, Expr, ExprLit, Lit, LitInt, LitStr, Type, parse_macro_input};

/// Implements `IntegrationEvent`, from an `#[event(...)]` attribute.
///
/// | Setting | Meaning |
/// |---|---|
/// | `name = "order.placed"` | The event's type on the wire. Required. |
/// | `topic = ORDERS` | A constant `Topic`. Required. |
/// | `key = order_id` | A field that implements `Display`. Required on an ordered topic. |
/// | `key = customer.id`, `key = account()` | A nested field, or a method that takes `&self`. |
/// | `version = 2` | The default is 1. |
/// | `codec = RawBytes` | The default is `Json`. |
///
/// ```
/// use ferrybus::{IntegrationEvent, Topic};
/// use serde::{Deserialize, Serialize};
///
/// const TRANSFERS: Topic = Topic::ordered("transfers");
///
/// #[derive(Serialize, Deserialize, IntegrationEvent)]
/// #[event(name = "transfer.booked", version = 2, topic = TRANSFERS, key = account())]
/// struct Booked {
///     bank: u16,
///     number: u64,
/// }
///
/// impl Booked {
///     fn account(&self) -> String {
///         format!("{}/{}", self.bank, self.number)
///     }
/// }
///
/// assert_eq!(Booked { bank: 7, number: 42 }.key().as_deref(), Some("7/42"));
/// ```
#[proc_macro_derive(IntegrationEvent, attributes(event))]
pub fn derive_integration_event(input: TokenStream) -> TokenStream {
    let input = parse_macro_input!(input as DeriveInput);
    integration_event(&input).unwrap_or_else(syn::Error::into_compile_error).into()
}

/// Implements `DomainEvent`.
#[proc_macro_derive(DomainEvent)]
pub fn derive_domain_event(input: TokenStream) -> TokenStream {
    let DeriveInput { ident, generics, .. } = parse_macro_input!(input as DeriveInput);
    let (parameters, arguments, bounds) = generics.split_for_impl();
    quote!(impl #parameters ::ferrybus::DomainEvent for #ident #arguments #bounds {}).into()
}

#[derive(Default)]
struct Settings {
    name: Option<LitStr>,
    version: Option<LitInt>,
    topic: Option<Expr>,
    key: Option<Expr>,
    codec: Option<Type>,
}

/// A key is written as what would follow `self.`.
fn check_key(key: Expr) -> syn::Result<Expr> {
    let mut start = &key;
    loop {
        start = match start {
            Expr::Field(field) => &field.base,
            Expr::MethodCall(call) => &call.receiver,
            Expr::Call(call) => &call.func,
            Expr::Path(name) if name.path.get_ident().is_some_and(|it| it != "self") => break,
            Expr::Lit(ExprLit { lit: Lit::Int(_) | Lit::Float(_), .. }) => break,
            _ => {
                let advice = "write the key as `field`, `field.inner` or `method()`";
                return Err(syn::Error::new(key.span(), advice));
            }
        };
    }
    Ok(key)
}

fn read_settings(input: &DeriveInput) -> syn::Result<Settings> {
    let mut settings = Settings::default();
    for attribute in input.attrs.iter().filter(|attribute| attribute.path().is_ident("event")) {
        attribute.parse_nested_meta(|meta| {
            let setting = meta.path.get_ident().map(ToString::to_string).unwrap_or_default();
            let repeated = match setting.as_str() {
                "name" => settings.name.replace(meta.value()?.parse()?).is_some(),
                "version" => settings.version.replace(meta.value()?.parse()?).is_some(),
                "topic" => settings.topic.replace(meta.value()?.parse()?).is_some(),
                "key" => settings.key.replace(check_key(meta.value()?.parse()?)?).is_some(),
                "codec" => settings.codec.replace(meta.value()?.parse()?).is_some(),
                _ => {
                    return Err(meta.error("expected `name`, `version`, `topic`, `key` or `codec`"));
                }
            };
            if repeated { Err(meta.error("this setting is given twice")) } else { Ok(()) }
        })?;
    }
    Ok(settings)
}

fn integration_event(input: &DeriveInput) -> syn::Result<proc_macro2::TokenStream> {
    let Settings { name, version, topic, key, codec } = read_settings(input)?;
    let ident = &input.ident;
    let (Some(name), Some(topic)) = (name.filter(|name| !name.value().is_empty()), topic) else {
        return Err(syn::Error::new(
            ident.span(),
            r#"add `#[event(name = "thing.happened", topic = TOPIC)]`"#,
        ));
    };
    let version = version.map(|version| quote!(const VERSION: u32 = #version;));
    let codec = codec.map_or_else(|| quote!(::ferrybus::Json), |codec| quote!(#codec));
    let key_check = key.is_none().then(|| {
        quote_spanned! {topic.span()=>
            const _: () = {
                const DECLARED: &::ferrybus::Topic = &#topic;
                assert!(!DECLARED.is_ordered(), "an event on an ordered topic needs `key = FIELD`");
            };
        }
    });
    let key = key.map(|field| {
        quote! {
            fn key(&self) -> ::core::option::Option<::std::string::String> {
                ::core::option::Option::Some(::std::string::ToString::to_string(&self.#field))
            }
        }
    });
    let (parameters, arguments, bounds) = input.generics.split_for_impl();
    Ok(quote! {
        impl #parameters ::ferrybus::IntegrationEvent for #ident #arguments #bounds {
            const NAME: &'static str = #name;
            const TOPIC: &'static ::ferrybus::Topic = &#topic;
            #version
            type Codec = #codec;
            #key
        }
        #key_check
    })
}
