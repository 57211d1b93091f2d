-- Sliding windows, calendar quotas, places in flight and bans. This mirrors algorithms/tally.rs, and
-- tallies_tests.rs holds the two together.
--
-- A value is doubles: the tokens spent, then its entries, earliest first. An entry is an expiry and a
-- number of tokens, and for a place also its id. Entries stay packed, so that a call unpacks only
-- those at the two ends.
local WINDOW_ENTRIES, MAX_ENTRIES, MAX_USED, BAN_WEIGHT = 128, 256, 2 ^ 52, 1024
local NEVER = 2 ^ 53 - 1
local sub = string.sub

-- By key: its packed entries.
local entries = {}

local function tally_action(op, kind, amount, bound, period, a, b, c, d)
  local expiry, slack = now + period, 0
  if kind == CALENDAR then
    slack = 2 * period
    if now < a or now >= d then
      -- The sender's clock is over a period off, which it learns from the reply.
      expiry = b + (floor((now - b) / period) + 1) * period
    else
      expiry = now < b and b or now < c and c or d
    end
  elseif period == 0 then
    expiry = NEVER
  end
  return {
    op = op, whole = amount, bound = bound, expiry = expiry, horizon = expiry + slack,
    size = kind == PLACES and 24 or 16, entry_size = kind == WINDOW and a or 0,
    ban = op == BAN and { length = a, ends = b, memory = c },
  }
end

-- Puts `new` in place of the `size` bytes at `at`.
local function splice(k, at, size, new)
  entries[k], dirty[k] = sub(entries[k], 1, at - 1) .. new .. sub(entries[k], at + size), true
end

-- Brings key `k` up to now, and returns its tokens spent.
local function open_tally(k, action)
  local size, list, used, at = action.size, entries[k], wholes[k], 1
  if not list then
    list, used, at = stored[k], 0, 9
    if list and #list > 8 and (#list - 8) % size == 0 then used = unpack_struct('<d', list) end
    -- Absent, or not a value of ours.
    if not (used > 0 and used <= MAX_USED) then list, used = '', 0 end
  end
  while at <= #list do
    local expiry, tokens = unpack_struct('<dd', list, at)
    if expiry > now then break end
    used, at = used - tokens, at + size
  end
  if at > #list or not (used > 0) then list, used = '', 0 elseif at > 1 then list = sub(list, at) end
  entries[k], wholes[k], owners[k] = list, used, action
  if used > 0 and not (unpack_struct('<d', list, #list - size + 1) <= action.horizon) then
    for own = 1, #list, size do
      if not (unpack_struct('<d', list, own) <= action.expiry) then splice(k, own, 8, pack('<d', action.expiry)) end
    end
  end
  return used
end

local function merge_small_entries(k)
  local list, merged, small = entries[k], {}, 2 * math.ceil(wholes[k] / WINDOW_ENTRIES)
  local before
  for at = 1, #list, 16 do
    local expiry, tokens = unpack_struct('<dd', list, at)
    local joins = before and before + tokens <= small
    before = joins and before + tokens or tokens
    merged[joins and #merged or #merged + 1] = pack('<dd', expiry, before)
  end
  entries[k] = table.concat(merged)
end

-- Spends `tokens`, whether they fit or not. `id` is set for a place.
local function take_tokens(k, action, tokens, id)
  local list, used = entries[k], wholes[k]
  if tokens > MAX_USED - used then tokens = MAX_USED - used end
  if tokens <= 0 then return end
  local expiry, last_expiry, last_tokens = action.expiry
  wholes[k], dirty[k] = used + tokens, true
  if id then
    entries[k] = list .. pack('<ddd', expiry, tokens, id)
    return
  end
  if list ~= '' then last_expiry, last_tokens = unpack_struct('<dd', list, #list - 15) end
  if last_expiry and (last_expiry >= expiry or last_tokens < action.entry_size) then
    entries[k] = sub(list, 1, -17) .. pack('<dd', last_expiry > expiry and last_expiry or expiry, last_tokens + tokens)
  else
    entries[k] = list .. pack('<dd', expiry, tokens)
    if #list + 16 >= 16 * MAX_ENTRIES then merge_small_entries(k) end
  end
end

-- Takes at most `tokens` out of the entry at `at`, and returns how many that was.
local function give_back(k, action, at, tokens)
  local _, own = unpack_struct('<dd', entries[k], at)
  if tokens < own then splice(k, at + 8, 8, pack('<d', own - tokens)) else tokens = own; splice(k, at, action.size, '') end
  wholes[k] = wholes[k] - tokens
  return tokens
end

local function free_place(k, action, id)
  local mark, at = pack('<d', id), 0
  repeat at = string.find(entries[k], mark, at + 1, true) until not at or at % 24 == 17
  if at then give_back(k, action, at - 16, MAX_USED) end
end

local function correct_tally(k, action, id)
  local op, amount = action.op, action.whole
  if op == RESET then
    entries[k], wholes[k], dirty[k] = '', 0, true
  elseif id and (op == DEBIT or op == UNDO) then
    free_place(k, action, id)
    if op == DEBIT then take_tokens(k, action, amount, id) end
  elseif op == DEBIT or op == RAISE then
    take_tokens(k, action, op == RAISE and amount - wholes[k] or amount)
  elseif op == REFUND then
    while amount > 0 and entries[k] ~= '' do amount = amount - give_back(k, action, 1, amount) end
  elseif (op == UNDO or op == LEAVE) and action.bound > now then
    -- The charge is in the first entry that does not expire before it, which is near the end.
    local list, at = entries[k], #entries[k] + 1
    while at > 1 and unpack_struct('<d', list, at - 16) >= action.bound do at = at - 16 end
    if at <= #list then give_back(k, action, at, amount) end
  elseif op == BAN and wholes[k] < BAN_WEIGHT then
    local ends = action.ban.ends > 0 and action.ban.ends or now + action.ban.length
    entries[k] = pack('<dddd', ends, BAN_WEIGHT, ends + action.ban.memory, amount)
    wholes[k], dirty[k] = BAN_WEIGHT + amount, true
    open_tally(k, action)
  end
end

-- The three times of `Timing`.
local function timing(k, action)
  local list, left, size = entries[k], wholes[k], action.size
  local lifetime = action.expiry < NEVER and action.expiry - now or 0
  -- The expiry of a place says nothing about when it will be free.
  if list == '' or size == 24 then return 0, 0, lifetime end
  local tolerance, expiry, tokens = action.op <= TAKE and action.bound or MAX_USED
  for at = 1, #list, size do
    expiry, tokens = unpack_struct('<dd', list, at)
    left = left - tokens
    if left <= tolerance then break end
  end
  return expiry - now, unpack_struct('<d', list, #list - 15) - now, lifetime
end

local function save_tally(k)
  local list = entries[k]
  local expiry = list ~= '' and unpack_struct('<d', list, #list - owners[k].size + 1)
  if expiry and expiry > now then write(k, pack('<d', wholes[k]) .. list, expiry) else call('DEL', KEYS[k]) end
end

