//! The console's page, in headless Chromium.

use fantoccini::key::Key;
use fantoccini::{Client, ClientBuilder, Locator};
use hyper_util::client::legacy::connect::HttpConnector;
use limiter_testkit::{ChromeDriver, eventually_async};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

const RULES: &str = "client.trusted_proxies = ['127.0.0.1']
                     limits.api = { rate = '30/min', key = 'user' }
                     backends.db = {}
                     routes.'/' = { limits = ['api'], backend = 'db' }
                     routes.'/feed'.fallback = { status = 203, body = 'old' }";
const MARKUP: &str = "<img src=x onerror=alert(1)><b>bold</b>";

struct Page {
    browser: Client,
    _driver: ChromeDriver,
    _profile: TempDir,
}

impl Page {
    async fn open(playground: &Playground, more_args: &[&str]) -> Self {
        let (driver, profile) = (ChromeDriver::start(), TempDir::new().unwrap());
        let directory = format!("--user-data-dir={}", profile.path().display());
        let args = [&ChromeDriver::browser_args()[..], more_args, &[&directory]].concat();
        let phone = more_args
            .is_empty()
            .then(|| json!({ "deviceMetrics": { "width": 360, "height": 740 } }));
        let mut options = json!({ "args": args });
        phone.into_iter().for_each(|phone| options["mobileEmulation"] = phone);
        let capabilities = [("goog:chromeOptions".to_owned(), options)].into_iter().collect();
        let browser = ClientBuilder::new(HttpConnector::new())
            .capabilities(capabilities)
            .connect(&driver.url())
            .await
            .unwrap();
        browser.goto(&format!("http://{}/_limiter", playground.process.addr())).await.unwrap();
        Self { browser, _driver: driver, _profile: profile }
    }

    async fn eval(&self, expression: &str) -> Value {
        self.browser.execute(&format!("return {expression}"), Vec::new()).await.unwrap()
    }

    /// Waits until the visible text of the element at `selector` has `text`.
    async fn until_shown(&self, selector: &str, text: &str) {
        let shown = format!(
            "(own => own?.checkVisibility() ? own.innerText : '')(document.querySelector({selector:?}))"
        );
        let has_it = async || self.eval(&shown).await.as_str().unwrap().contains(text);
        eventually_async(&format!("{selector} shows {text:?}"), PATIENCE, has_it).await;
    }

    /// Types into whatever has the focus.
    async fn press(&self, keys: &str) {
        let typed = async || match self.browser.active_element().await {
            Ok(focused) => focused.send_keys(keys).await.is_ok(),
            Err(_) => false,
        };
        eventually_async("the keys are taken", PATIENCE, typed).await;
    }

    /// A row may be drawn again between finding and clicking.
    async fn click(&self, selector: &str) {
        let clicked = async || match self.browser.find(Locator::Css(selector)).await {
            Ok(found) => found.click().await.is_ok(),
            Err(_) => false,
        };
        eventually_async(&format!("{selector} is clicked"), PATIENCE, clicked).await;
    }

    async fn sign_in(&self) {
        self.until_shown("#sign-in", "Token").await;
        self.press(&format!("{TOKEN}{}", Key::Enter)).await;
        self.until_shown("#limits", "api").await;
    }

    /// Fills the form of a new change with pairs of a field and its value, and submits it.
    async fn order(&self, fields: &[(&str, &str)]) {
        self.click("#new-change").await;
        for (name, value) in fields {
            let field = self
                .browser
                .find(Locator::Css(&format!("#change-form [name={name}]")))
                .await
                .unwrap();
            match field.tag_name().await.unwrap().as_str() {
                "select" => field.select_by_value(value).await.unwrap(),
                _ => field.send_keys(value).await.unwrap(),
            }
        }
        self.click("#change-submit").await;
    }

    async fn undo(&self) {
        self.click("#changes button").await;
        self.until_shown("#changes", "None").await;
    }
}

fn flood(playground: &Playground, user: &str) {
    (0..60).for_each(|_| drop(playground.ask("GET /", &[&format!("x-demo-user: {user}")])));
}

#[tokio::test]
async fn an_operator_finds_previews_acts_and_undoes() {
    let playground = Playground::start("axum", Some(&file(RULES)));
    let page = Page::open(&playground, &["--window-size=1280,1000"]).await;
    let status = |target: &str| playground.ask(target, &["x-demo-user: ann"]).status;
    page.until_shown("#sign-in", "Token").await;
    page.press(&format!("a-wrong-token{}", Key::Enter)).await;
    page.until_shown("#sign-in-error", "wrong").await;
    page.sign_in().await;
    page.until_shown("#limits", "No requests in the last minute").await;

    flood(&playground, "ann");
    page.until_shown("#limits tbody tr", "ann").await;
    let is_charted =
        async || !page.eval("chart.textContent").await.as_str().unwrap().contains("No requests");
    eventually_async("the chart shows it", PATIENCE, is_charted).await;
    page.click("[aria-label^='Change the quota of ann']").await;
    page.press(&format!("1/min{}", Key::Enter)).await;
    page.until_shown("#preview td", "ann").await;
    assert_eq!(playground.console("changes", Value::Null)["changes"], json!([]));
    page.click("#change-submit").await;
    page.until_shown("#changes", "quota of api: 1/min, for ann").await;
    page.until_shown("#notice", "only this process").await;
    page.undo().await;

    page.click("#look-up").await;
    page.browser
        .find(Locator::Css("#key-form [name=key]"))
        .await
        .unwrap()
        .send_keys("ann")
        .await
        .unwrap();
    page.click("#key-reset").await;
    page.until_shown("#key-result", "30 of 30 left").await;
    page.click("#key-form [data-close]").await;

    for (fields, shown, target, changed) in [
        (&[("who", "user:ann")][..], "block user:ann", "GET /", 403),
        (&[("action", "allow"), ("who", "user:ann")], "allow user:ann", "GET /", 200),
        (&[("action", "shadow")], "shadow api", "GET /", 200),
        (&[("action", "degrade"), ("route", "/feed")], "degrade /feed", "GET /feed", 203),
        (&[("action", "breaker")], "breaker of db open", "GET /", 503),
    ] {
        page.order(fields).await;
        page.until_shown("#changes", shown).await;
        assert_eq!(status(target), changed, "{shown}");
        page.undo().await;
        assert_eq!(status(target), 200, "{shown}");
    }

    page.order(&[("who", "nobody")]).await;
    page.until_shown("#change-error", "such as 192.0.2.7").await;
    page.click("#change-form [data-close]").await;
    page.order(&[("who", "0.0.0.0/0")]).await;
    page.until_shown("#change-submit", "Apply to everyone").await;
    assert_eq!(status("GET /"), 200);
    page.click("#change-submit").await;
    page.until_shown("#changes", "block 0.0.0.0/0").await;
    page.browser.refresh().await.unwrap();
    page.undo().await;

    let loaded = page
        .eval("performance.getEntries().map(own => own.name).filter(name => name.includes('//'))")
        .await;
    let own = format!("http://{}/_limiter", playground.process.addr());
    assert!(
        loaded
            .as_array()
            .unwrap()
            .iter()
            .flat_map(Value::as_str)
            .all(|url| url.starts_with(&own) && !url.contains(TOKEN)),
        "{loaded}"
    );
    drop(playground);
    page.until_shown("#problem", "does not answer").await;
}

#[tokio::test]
async fn on_a_phone_it_fits_keeps_strangers_text_as_text_and_works_by_keyboard() {
    let playground = Playground::start("actix", Some(&file(RULES)));
    flood(&playground, MARKUP);
    flood(&playground, &"w".repeat(200));
    playground.console(
        "changes",
        json!({ "action": "allow", "who": format!("user:{MARKUP}"), "reason": MARKUP }),
    );
    let page = Page::open(&playground, &[]).await;
    page.sign_in().await;
    page.until_shown("#limits", MARKUP).await;
    page.until_shown("#changes", MARKUP).await;
    assert_eq!(page.eval("document.querySelectorAll('main img, main b').length").await, 0);
    assert_eq!(page.eval("document.documentElement.scrollWidth").await, 360);

    let is_on_block = async || {
        page.press(&Key::Tab.to_string()).await;
        page.eval("document.activeElement.ariaLabel ?? ''")
            .await
            .as_str()
            .unwrap()
            .starts_with("Block www")
    };
    eventually_async("the tab key reaches a key's button", PATIENCE, is_on_block).await;
    page.press(&Key::Enter.to_string()).await;
    page.until_shown("#change-dialog", "Who").await;
    page.press(&format!("{}{}", Key::Tab, Key::Enter)).await;
    page.until_shown("#changes", "block user:www").await;

    page.click("#sign-out").await;
    page.until_shown("#sign-in", "Token").await;
    assert_eq!(
        page.eval("[sessionStorage.length, document.body.textContent.includes('www')]").await,
        json!([0, false])
    );
}
