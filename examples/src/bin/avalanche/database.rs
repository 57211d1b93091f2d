//! A SQLite catalogue behind a small pool, and a record of the load on it.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rusqlite::{Connection, Row};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;
use tokio::sync::Semaphore;

use crate::Result;

/// Connections, for the whole fleet.
pub(crate) const POOL: usize = 4;
/// A query that finds no free connection in this time fails.
const POOL_WAIT: Duration = Duration::from_millis(100);
const CATEGORIES: u32 = 25;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Product {
    price: f64,
    category_average: f64,
}

impl Product {
    fn read(row: &Row<'_>) -> rusqlite::Result<Option<Self>> {
        let (price, average): (Option<f64>, Option<f64>) = (row.get("price")?, row.get("average")?);
        Ok(price.zip(average).map(|(price, category_average)| Self { price, category_average }))
    }
}

/// The database file, which is deleted with it.
pub(crate) struct Catalogue {
    path: PathBuf,
    /// Indexed by id, so that a cache can be filled without a query for each.
    pub(crate) products: Vec<Product>,
    _directory: TempDir,
}

impl Catalogue {
    /// Its ids are `0..size`.
    pub(crate) fn create(size: u32) -> Result<Self> {
        let directory = tempfile::tempdir()?;
        let path = directory.path().join("catalogue.db");
        let connection = Connection::open(&path)?;
        connection.execute_batch(&format!(
            "CREATE TABLE products (category INTEGER, id INTEGER, price REAL, PRIMARY KEY (category, id)) WITHOUT ROWID;
             WITH RECURSIVE ids(id) AS (SELECT 0 UNION ALL SELECT id + 1 FROM ids WHERE id + 1 < {size})
             INSERT INTO products SELECT id % {CATEGORIES}, id, 1 + abs(random() % 10000) / 100.0 FROM ids;"
        ))?;
        let products = connection
            .prepare("SELECT price, avg(price) OVER (PARTITION BY category) AS average FROM products ORDER BY id")?
            .query_map([], Product::read)?
            .filter_map(|row| row.transpose())
            .collect::<rusqlite::Result<_>>()?;
        Ok(Self { path, products, _directory: directory })
    }
}

/// What was asked of the database. A query counts from when it starts to wait for a connection.
#[derive(Default)]
pub(crate) struct Load {
    pub(crate) arrivals: Vec<Instant>,
    pub(crate) peak_in_flight: usize,
    in_flight: usize,
}

/// Counts a query as in flight until it is dropped, so also when its caller gives up.
struct InFlight<'a>(&'a Mutex<Load>);

impl<'a> InFlight<'a> {
    fn begin(record: &'a Mutex<Load>) -> Self {
        let mut load = record.lock();
        load.arrivals.push(Instant::now());
        load.in_flight += 1;
        load.peak_in_flight = load.peak_in_flight.max(load.in_flight);
        Self(record)
    }
}

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        self.0.lock().in_flight -= 1;
    }
}

pub(crate) struct Database {
    /// Holds at least as many as `permits`.
    idle: Mutex<Vec<Connection>>,
    permits: Arc<Semaphore>,
    pub(crate) load: Mutex<Load>,
}

impl Database {
    pub(crate) fn open(catalogue: &Catalogue) -> Result<Arc<Self>> {
        let idle = (0..POOL)
            .map(|_| Connection::open(&catalogue.path))
            .collect::<rusqlite::Result<_>>()?;
        Ok(Arc::new(Self {
            idle: Mutex::new(idle),
            permits: Arc::new(Semaphore::new(POOL)),
            load: Mutex::default(),
        }))
    }

    pub(crate) async fn product(self: Arc<Self>, id: u32) -> Result<Option<Product>> {
        let _in_flight = InFlight::begin(&self.load);
        let permit =
            tokio::time::timeout(POOL_WAIT, self.permits.clone().acquire_owned()).await??;
        let pool = self.clone();
        tokio::task::spawn_blocking(move || {
            let connection = pool.idle.lock().pop().ok_or("the pool has lost a connection")?;
            let product = query(&connection, id);
            pool.idle.lock().push(connection);
            drop(permit);
            Ok(product?)
        })
        .await?
    }
}

/// Reads the id's whole category, whether or not the product exists.
fn query(connection: &Connection, id: u32) -> rusqlite::Result<Option<Product>> {
    let sql = "SELECT max(price) FILTER (WHERE id = ?1) AS price, avg(price) AS average FROM products WHERE category = ?2";
    connection.prepare_cached(sql)?.query_row([id, id % CATEGORIES], Product::read)
}
