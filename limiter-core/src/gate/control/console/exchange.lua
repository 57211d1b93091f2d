-- One replica's turn at what the consoles of a fleet share.
--
-- KEYS   the changes; the mark that someone looks; the list of reporters; this replica's report
-- ARGV   the version of the changes that the replica knows; the changes to store in its place, if any; 1 if
--        an operator is looking there; the replica's id; its report, if any
-- Reply  the changes, or nil if the replica knows them; 1 if someone looks; the ids of the reporters
--
-- The changes start with their version. The list has `ID:SECOND` for each reporter.
local VERSION_SIZE, CHANGES_LIFETIME, LOOK_LIFETIME, REPORT_LIFETIME = 16, '2678400', '10', 3
local call = redis.call
local changes, looking, list = unpack(call('MGET', KEYS[1], KEYS[2], KEYS[3]))
local is_known = string.sub(changes or '', 1, VERSION_SIZE) == ARGV[1]

-- A script that starts with a deletion may write to a full server, where a block may be needed most.
local function store(key, lifetime, value)
  call('DEL', key)
  call('SETEX', key, lifetime, value)
end

if is_known and ARGV[2] ~= '' then store(KEYS[1], CHANGES_LIFETIME, ARGV[2]) end
if ARGV[3] == '1' then store(KEYS[2], LOOK_LIFETIME, '1') end

local reporters, is_wanted = {}, ARGV[3] == '1' or ARGV[5] ~= ''
if is_wanted then
  local now, entries = tonumber(call('TIME')[1]), {}
  for id, second in string.gmatch(list or '', '(%x+):(%d+)') do
    if id ~= ARGV[4] and math.abs(now - second) <= REPORT_LIFETIME then
      reporters[#reporters + 1], entries[#entries + 1] = id, id .. ':' .. second
    end
  end
  if ARGV[5] ~= '' then
    entries[#entries + 1] = ARGV[4] .. ':' .. string.format('%d', now)
    store(KEYS[3], REPORT_LIFETIME + 1, table.concat(entries, ' '))
    store(KEYS[4], REPORT_LIFETIME, ARGV[5])
  end
end
return { not is_known and (changes or ''), looking and 1 or 0, reporters }
