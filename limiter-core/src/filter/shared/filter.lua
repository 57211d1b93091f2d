-- Changes a shared filter. ARGV[1] names the operation; each does a bounded amount of work.
local STATE, TABLE, NEXT, JOURNAL = KEYS[1], KEYS[2], KEYS[3], KEYS[4]

local MAX_KICKS = 500
local MAX_SCAN_MS = 3600000
-- A rebuild adds this entry, which is no id, to the journal. If it goes missing, so did the journal.
local WITNESS = 'rebuild'
-- The fingerprint of a free slot.
local FREE = '\0\0\0\0\0\0'

-- Some servers would write a round number in exponent form.
local function int(number) return string.format('%d', number) end

-- Runs `command` on each of the id's bits, with the further arguments. Returns false at the first that replies
-- with `stop`.
local function all_bits(t, id, stop, command, ...)
  local key, bits = t.key, t.bits
  local at, step = unpack_struct('>I6I6', id)
  at, step = at % bits, step % bits
  for round = 1, t.hashes do
    if call(command, key, int(at), ...) == stop then return false end
    at, step = (at + step) % bits, (step + round) % bits
  end
  return true
end

-- The other bucket in which the fingerprint `mark` may be.
local function other(t, bucket, mark)
  return (unpack_struct('>I6', mark) - bucket) % t.buckets
end

-- An id's fingerprint and its two buckets.
local function candidates(t, id)
  local first, mark = unpack_struct('>I6c6', id)
  if mark == FREE then mark = '\0\0\0\0\0\1' end
  first = first % t.buckets
  return mark, first, other(t, first, mark)
end

-- The offset of the slot that holds `mark`, and the bucket's bytes.
local function find(t, bucket, mark)
  local start = bucket * BUCKET
  local slots = call('GETRANGE', t.key, int(start), int(start + BUCKET - 1))
  local at = position(slots, mark)
  return at and start + at - 1, slots
end

-- The offset of the id's fingerprint in a cuckoo table, or nil.
local function locate(t, id)
  local mark, first, second = candidates(t, id)
  return find(t, first, mark) or (find(t, second, mark))
end

local function contains(t, id)
  if t.bloom then return all_bits(t, id, 0, 'GETBIT') end
  return locate(t, id) ~= nil
end

-- Returns the number of kicks that the insertion took, or false if the table is full and so has
-- lost an id.
local function insert(t, id)
  if t.bloom then return all_bits(t, id, nil, 'SETBIT', '1') and 0 end
  if locate(t, id) then return 0 end
  local mark, bucket, second = candidates(t, id)
  local free, slots = find(t, bucket, FREE)
  free = free or find(t, second, FREE)
  for kicks = 0, MAX_KICKS do
    if free then
      call('SETRANGE', t.key, int(free), mark)
      return kicks
    end
    local at = (math.random(BUCKET / PRINT) - 1) * PRINT
    call('SETRANGE', t.key, int(bucket * BUCKET + at), mark)
    mark = slots:sub(at + 1, at + PRINT)
    bucket = other(t, bucket, mark)
    free, slots = find(t, bucket, FREE)
  end
  return false
end

-- The token stays, to tell an earlier rebuild that it was superseded.
local function end_rebuild()
  call('HDEL', STATE, 'began', 'began_on', 'next', 'lease')
  call('DEL', NEXT)
  call('ZREM', JOURNAL, WITNESS)
end

local function journal(id, now, window)
  call('ZADD', JOURNAL, 'GT', int(now + window), id)
end

-- Why the rebuild that holds `token` cannot go on, if it cannot.
local function obstacle(token)
  local holder, began_on = unpack(call('HMGET', STATE, 'token', 'began_on'))
  if holder and holder ~= token then return { 'superseded', 0 } end
  if not began_on or began_on ~= server() or not call('ZSCORE', JOURNAL, WITNESS) then return { 'interrupted', 0 } end
end

local operation = ARGV[1]

-- Foreign data would fail every write for good, whereas a lost key is mended by a rebuild.
if read('HGET', STATE, 'token') == nil then call('DEL', STATE) end
if read('ZSCORE', JOURNAL, WITNESS) == nil then call('DEL', JOURNAL) end

if operation == 'add' then
  local id, now = ARGV[2], now_ms()
  local label, next_label, began = unpack(call('HMGET', STATE, 'table', 'next', 'began'))
  -- The first write is one that a full server refuses.
  journal(id, now, ARGV[3])
  local upcoming = open(NEXT, next_label)
  if began and (now - (tonumber(began) or 0) > MAX_SCAN_MS or (upcoming and not insert(upcoming, id))) then
    end_rebuild()
    began = nil
  end
  local old = call('ZRANGEBYSCORE', JOURNAL, '-inf', '(' .. (began or int(now)), 'LIMIT', 0, 16)
  if #old > 0 then call('ZREM', JOURNAL, unpack(old)) end
  local t = open(TABLE, label)
  if t and not insert(t, id) then
    call('HDEL', STATE, 'table')
    return 0
  end
  return 1

elseif operation == 'remove' then
  local t = open(TABLE, call('HGET', STATE, 'table'))
  if t and t.bloom then return 0 end
  call('ZREM', JOURNAL, ARGV[2])
  local at = t and locate(t, ARGV[2])
  if not at then return 0 end
  call('SETRANGE', TABLE, int(at), FREE)
  return 1

elseif operation == 'lost' then
  -- ARGV has each id, its commit window, and whether it is new. Deleting comes first, so that a
  -- full server runs all of this.
  end_rebuild()
  local now, t = now_ms(), open(TABLE, call('HGET', STATE, 'table'))
  for index = 2, #ARGV, 3 do
    local id = ARGV[index]
    if ARGV[index + 2] == '1' or not (t and contains(t, id)) then call('HDEL', STATE, 'table') end
    journal(id, now, ARGV[index + 1])
  end

elseif operation == 'begin' then
  -- ARGV has the token, the lease, and whether to begin only if nobody has built or is building.
  local label, built_on = unpack(call('HMGET', STATE, 'table', 'built_on'))
  if ARGV[4] == '1' and unready(STATE, open(TABLE, label), built_on) ~= UNBUILT then return 0 end
  local now = now_ms()
  call('HSET', STATE, 'token', ARGV[2], 'began', int(now), 'began_on', server() or '', 'lease', int(now + ARGV[3]))
  call('HDEL', STATE, 'next')
  call('DEL', NEXT)
  call('ZADD', JOURNAL, '+inf', WITNESS)
  return 1

elseif operation == 'renew' then
  -- ARGV has the token, the lease, and whether the scan has begun.
  local refusal, now = obstacle(ARGV[2]), now_ms()
  if refusal then return refusal end
  call('HSET', STATE, 'lease', int(now + ARGV[3]))
  if ARGV[4] == '0' then call('HSET', STATE, 'began', int(now)) end
  return { 'ok', 0 }

elseif operation == 'upload' then
  local refusal = obstacle(ARGV[2])
  if refusal then return refusal end
  if call('STRLEN', NEXT) ~= tonumber(ARGV[3]) then return { 'interrupted', 0 } end
  call('SETRANGE', NEXT, ARGV[3], ARGV[4])
  return { 'ok', 0 }

elseif operation == 'merge' then
  -- Copies a page of the journal to the uploaded table, and publishes that after the last page.
  local refusal, upcoming = obstacle(ARGV[2]), open(NEXT, ARGV[3])
  if refusal or not upcoming then return refusal or { 'interrupted', 0 } end
  -- From now on adds write to both tables, so the scan need not see them.
  call('HSET', STATE, 'next', ARGV[3])
  local began, began_on = unpack(call('HMGET', STATE, 'began', 'began_on'))
  local cursor, page = unpack(call('ZSCAN', JOURNAL, ARGV[4], 'COUNT', 100))
  local kicked = 0
  for index = 1, #page, 2 do
    local id = page[index]
    if id ~= WITNESS and tonumber(page[index + 1]) >= tonumber(began) then
      local kicks = insert(upcoming, id)
      kicked = kicked + (kicks or math.huge)
      -- A table that takes this many kicks is well past its capacity.
      if kicked > 8 * MAX_KICKS then
        end_rebuild()
        return { 'full', 0 }
      end
    end
  end
  if cursor == '0' then
    call('RENAME', NEXT, TABLE)
    call('HSET', STATE, 'table', ARGV[3], 'built_on', began_on)
    end_rebuild()
  end
  return { 'ok', cursor }

elseif operation == 'abandon' then
  if call('HGET', STATE, 'token') == ARGV[2] then end_rebuild() end
end
