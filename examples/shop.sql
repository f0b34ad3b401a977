-- The sample dump has no embedded schema, so its key, its decimal and its timestamp are declared here.
CREATE TABLE orders (
    id INTEGER PRIMARY KEY,
    customer TEXT,
    status TEXT,
    total DECIMAL(10, 2),
    placed_at TIMESTAMP(6)
);
