//! The default file, and commands that show what it does.

pub(crate) const FILE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/limits.toml");

pub(crate) fn curl_lines(url: &str) -> String {
    format!(
        r"
Serving {FILE}. In another terminal, try:

  # A token bucket: five failed logins pass, then 429.
  curl -s -o /dev/null -w '%{{http_code}}\n' -X POST -H 'x-demo-status: 401' '{url}/login?try=[1-7]'

  # Plans: x-ratelimit-limit follows the user's plan.
  curl -i -H 'x-demo-user: ann' -H 'x-demo-plan: pro' {url}/api/items

  # A metered stream: 2,000 are held and 40 are charged, as the second answer shows.
  curl -X POST -H 'x-demo-stream: 1s' -H 'x-demo-used: 40' {url}/chat; curl -i -X POST {url}/chat

  # A leaky bucket: six at once leave half a second apart.
  curl --no-progress-meter -Z --parallel-immediate -o /dev/null -w '%{{http_code}} after %{{time_total}}s\n' '{url}/export?n=[1-6]'

  # A timeout: 504 after half a second.
  curl -i -H 'x-demo-sleep: 2s' {url}/orders

  # A fallback in place of the handler's 500, marked by x-degraded.
  curl -i -H 'x-demo-status: 500' {url}/recommendations/7

  # A stale copy in place of the handler's 500: the second answer repeats the first.
  curl {url}/catalog; curl -i -H 'x-demo-status: 500' {url}/catalog

  # Slots: of six at once, four run and two get a 503.
  curl --no-progress-meter -Z --parallel-immediate -o /dev/null -w '%{{http_code}}\n' -H 'x-demo-sleep: 1s' '{url}/thumbnails/[1-6]'

  # The breaker: after a few failures, 503 without running the handler, for five seconds.
  curl -s -o /dev/null -w '%{{http_code}}\n' -H 'x-demo-status: 500' '{url}/orders?try=[1-8]'

  # What the gate has seen. Changes to the file apply when you save it.
  curl {url}/_status {url}/_metrics
"
    )
}
